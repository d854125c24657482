"""The rivals compute what we do, so that their times compare."""

import pytest
import torch

from benchmarks import networks
from benchmarks.calls import assert_same
from benchmarks.timing import DEVICE, with_peak_bytes
from tests.toys import random_batch


def first_step(rival):
    model = networks.network(rival, "test_convnext")
    loss = networks.training_step(rival, model, torch.float32, random_batch())(random_batch())
    return [loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])]


@pytest.mark.parametrize("rival", ["published", "eager", "reference", "checkpointing"])
def test_a_rivals_step_has_our_loss_and_gradient(rival):
    assert_same(first_step(rival), first_step("fused"), 1e-3)


def test_a_wrong_answer_is_refused():
    with pytest.raises(AssertionError, match="off by"):
        assert_same([torch.ones(4)], [torch.tensor([1.0, 1, 1, 0])], 5e-2)


def test_the_peak_is_the_most_held_at_once():
    def allocate():
        for size in (1 << 20, 3 << 20, 2 << 20):
            torch.empty(size, dtype=torch.uint8, device=DEVICE)

    assert with_peak_bytes(allocate)[1] == 3 << 20
