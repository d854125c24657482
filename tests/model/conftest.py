import pytest
import torch

from hmstunet import HMSTUNet


@pytest.fixture
def small():
    """Builds a small HMSTUNet with the same weights each time."""

    def build(**options):
        torch.manual_seed(0)
        model = HMSTUNet("test_convnext", **{"decoder_width": 16} | options)
        for name, parameter in model.named_parameters():
            if name.endswith("gamma"):  # It starts at 1e-6, which would hide the blocks.
                torch.nn.init.uniform_(parameter, 0.5, 1)
        return model

    return build
