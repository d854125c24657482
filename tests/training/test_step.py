import copy
import gc
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hmstunet.data.loader import Batch
from hmstunet.errors import TrainingError
from hmstunet.loss import DMCountLoss
from hmstunet.training.graph import GraphedBackward
from hmstunet.training.step import STATS, TrainStep, batch_norms, make_optimizer
from tests.toys import random_batch, tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def make_step(device="cpu", freeze_bn=False, checkpointing=False, lr=1e-3, **options):
    model = tiny_model(checkpointing=checkpointing).to(device).train()
    for norm in batch_norms(model):
        norm.train(not freeze_bn)
    return TrainStep(model, DMCountLoss(), make_optimizer(model, lr), **options)


def halves(batch):
    middle = batch.offsets[2]
    return (
        Batch(batch.images[:2], batch.points[:middle], batch.offsets[:3]),
        Batch(batch.images[2:], batch.points[middle:], batch.offsets[2:] - middle),
    )


def gradient(step):
    return torch.cat([parameter.grad.flatten() for parameter in step.parameters])


def assert_same_gradient(step, other, tolerance=1e-4):
    assert (gradient(step) - gradient(other)).norm() <= tolerance * gradient(other).norm()


def learned_state(step):
    weights = {k: v for k, v in step.model.state_dict().items() if v.is_floating_point()}
    return copy.deepcopy({"weights": weights, "optimizer": step.optimizer.state_dict()["state"]})


def test_steps_are_those_of_a_plain_loop():
    step, model = make_step(lr=1e-4), tiny_model(backend="reference")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0)
    for seed in range(4):
        batch = random_batch(seed=seed)
        density = model(step.normalize(batch.images))
        terms = DMCountLoss(backend="reference")(density, batch.points.split([5, 0, 40, 12]))
        optimizer.zero_grad()
        terms.total.backward()
        optimizer.step()
        stats = dict(zip(STATS, step(batch).tolist(), strict=True))
        expected = [value.item() for value in (*terms, density.sum())]
        assert [stats[name] for name in STATS[:5]] == pytest.approx(expected, rel=1e-4)
        assert (stats["heads"], stats["skipped"]) == (57, 0)


def test_accumulation_gives_the_whole_batchs_gradient():
    whole, split = make_step(freeze_bn=True), make_step(freeze_bn=True)
    torch.testing.assert_close(
        split(*halves(random_batch())), whole(random_batch()), rtol=1e-4, atol=0
    )
    assert_same_gradient(split, whole)


def test_checkpointing_changes_neither_gradients_nor_statistics():
    plain, lean = make_step(lr=0), make_step(lr=0, checkpointing=True)
    plain(random_batch()), lean(random_batch())
    assert_same_gradient(lean, plain)
    torch.testing.assert_close(lean.model.state_dict(), plain.model.state_dict())


def test_the_gradient_is_clipped():
    step = make_step(clip=0.5)
    assert step(random_batch())[STATS.index("grad_norm")] > 1
    assert gradient(step).norm() == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("poisoned", ["forward", "backward"])
def test_a_step_that_is_not_finite_changes_nothing(device, poisoned):
    step = make_step(device, clip=10.0)
    poison = torch.ones((), device=device)  # a tensor, so that a CUDA graph sees it change
    if poisoned == "forward":
        step.model.register_forward_pre_hook(lambda _, inputs: inputs[0] * poison)
    else:
        step.parameters[0].register_hook(lambda grad: grad * poison)
    step(random_batch())
    before = learned_state(step)

    poison.fill_(torch.inf)
    assert step(random_batch())[-1] == 1
    torch.testing.assert_close(learned_state(step), before, rtol=0, atol=0)
    poison.fill_(1)
    assert step(random_batch())[-1] == 0


class HostReads(TorchDispatchMode):
    """Notes each op that gives Python a value, or whose output's shape depends on one."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.seen.append(func)
        return func(*args, **kwargs or {})


class HostCopies(TorchFunctionMode):
    """Notes the copies to the host, which on the CPU are never dispatched."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.seen.append(func)
        return func(*args, **kwargs or {})


def test_a_step_reads_nothing_back_to_the_host():
    step, parts, seen = make_step(clip=10.0, precision="bf16"), halves(random_batch()), []
    with HostReads(seen), HostCopies(seen):
        stats = step(*parts)
        assert seen == []
        stats[0].item(), stats.tolist()
    assert len(seen) == 2


def rerun_instead_of_a_graph(function, model):
    """Like a capture, it warms up first and then returns its results in fixed tensors."""
    torch.rand(1)
    outputs = function()

    def replay():
        held = [parameter.grad for parameter in model.parameters()]
        stats, gradients = function()
        for fixed, new in zip(
            [outputs.stats, *outputs.gradients], [stats, *gradients], strict=True
        ):
            fixed.copy_(new)
        for parameter, gradient in zip(model.parameters(), held, strict=True):
            parameter.grad = gradient  # a real replay runs no Python
        return outputs

    return replay


def batches_that_outgrow_the_graph():
    """Steps of two parts. In the second, the buffer overflows in the middle of accumulating."""
    heads = [(5, 0, 40, 12), (3, 9, 5000, 1), (0, 0, 7, 2)]
    return [halves(random_batch(counts, seed=seed)) for seed, counts in enumerate(heads)]


def test_capturing_leaves_no_trace_and_drops_no_point():
    eager, graphed, captures = make_step(), make_step(), []

    def capture(function, _device):
        captures.append(len(graphed.graph.inputs.points))
        return rerun_instead_of_a_graph(function, graphed.model)

    graphed.graph = GraphedBackward(graphed.model, capture)
    random_state = torch.get_rng_state()
    for parts in [*batches_that_outgrow_the_graph(), [random_batch()]]:
        torch.testing.assert_close(graphed(*parts), eager(*parts))
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert captures == [4096, 10002, 4096]


@pytest.mark.parametrize("fault", [torch.Tensor.zero_, lambda grad: grad.fill_(torch.nan)])
def test_a_graph_that_differs_from_the_eager_step_is_refused(fault):
    step = make_step()

    def capture(function, _device):
        outputs = function()
        fault(outputs.gradients[-2])
        return lambda: outputs

    step.graph = GraphedBackward(step.model, capture)
    with pytest.raises(TrainingError, match=r"differs .* gradient of head\.out\.weight"):
        step(random_batch())


def test_a_graph_dies_with_its_step_and_needs_no_collector():
    def capture(function, _device):
        outputs = function()
        return lambda: outputs

    step = make_step(lr=0)
    step.graph = GraphedBackward(step.model, capture)
    step(random_batch())
    replay = weakref.ref(step.graph.replay)
    gc.disable()
    try:
        del step
        assert replay() is None
    finally:
        gc.enable()


@needs_gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_cuda_graph_gives_the_eager_step(checkpointing):
    options = {"lr": 0, "precision": "fp32", "checkpointing": checkpointing}
    eager, graphed = (make_step("cuda", cuda_graph=graph, **options) for graph in (False, True))
    random_state = torch.cuda.get_rng_state()
    for parts in batches_that_outgrow_the_graph():
        torch.testing.assert_close(graphed(*parts), eager(*parts), rtol=1e-3, atol=1e-3)
        assert_same_gradient(graphed, eager, 1e-3)
    torch.testing.assert_close(
        graphed.model.state_dict(), eager.model.state_dict(), rtol=1e-4, atol=1e-4
    )
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@needs_gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_gpu_step_never_synchronises(cuda_graph):
    step = make_step("cuda", clip=10.0, cuda_graph=cuda_graph)
    step(random_batch())
    torch.cuda.set_sync_debug_mode("error")
    try:
        stats = step(random_batch(seed=1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats.isfinite().all()
