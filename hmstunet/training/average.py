"""A running average of the weights, which scores better than any one step's."""

from copy import deepcopy

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hmstunet.model import HMSTUNet
from hmstunet.training.step import batch_norms


class WeightAverage:
    """`model` is an exponential average of `source`, BatchNorm's statistics included."""

    def __init__(self, source: HMSTUNet, decay: float) -> None:
        self.model = deepcopy(source).eval().requires_grad_(False)
        for norm in batch_norms(self.model):  # Unused, and a resumed run would start it elsewhere.
            norm.num_batches_tracked.zero_()  # type: ignore[union-attr]
        self.decay = decay
        self.tensors, self.sources = _floats(self.model), list(_floats(source).values())

    def update(self, step: int) -> None:
        # Early on the memory is a tenth of the steps so far, so the first weights soon fade.
        decay = min(self.decay, step / (step + 9))
        get_ema_multi_avg_fn(decay)(list(self.tensors.values()), self.sources, step)

    def state(self) -> dict[str, Tensor]:
        return {f"average/{name}": value for name, value in self.tensors.items()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        for name, value in self.state().items():
            value.copy_(state[name])


def _floats(model: HMSTUNet) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if value.is_floating_point()}
