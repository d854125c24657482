"""The fused ops behave like PyTorch's own."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from tests.support.accuracy import assert_accurate, assert_same_bits, outputs_and_gradients

from .cases import CASES


@pytest.fixture(params=[case for case in CASES if case.op.differentiable], ids=str)
def op(request):
    """(the case, its inputs, the gradient of its output)."""
    with request.param.activate() as target:
        yield request.param, *request.param.draw(target.device)


@pytest.fixture(params=[case for case in CASES if not case.op.differentiable], ids=str)
def solver(request):
    """(the case, its inputs), for an op with no gradient."""
    with request.param.activate() as target:
        yield request.param, request.param.inputs(target.device)


class OurCalls(TorchDispatchMode):
    """Records each call of one of our registered operators, and what it returned."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "hmstunet":
            self.calls.append((operator, tree_map_only(torch.Tensor, torch.detach, args), result))
        return result


def test_opcheck(op):
    with OurCalls() as recorded:
        outputs_and_gradients(*op)
    assert len(recorded.calls) == 2
    for operator, args, _ in recorded.calls:
        torch.library.opcheck(operator, args)


def test_opcheck_of_a_solver(solver):
    case, inputs = solver
    with OurCalls() as recorded:
        case(*inputs)
    ((operator, args, _),) = recorded.calls
    torch.library.opcheck(operator, args)


def test_compiles_once_for_every_size(op, compile_once):
    case, inputs, _ = op
    compiled = compile_once(lambda *xs: case(*xs))
    for grown in (9, 11):  # Sizes that equal no other, which would be compiled as one.
        inputs, grad_out = case.draw(inputs[0].device, grown)
        assert_accurate(compiled, lambda *xs: case(*xs, backend="reference"), inputs, grad_out)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_solver_compiles_once_for_every_size(solver, backend, compile_once):
    case, inputs = solver
    compiled = compile_once(lambda *xs: case(*xs, backend=backend))
    for grown in (1, 4):
        inputs = case.inputs(inputs[0].device, grown)
        assert_same_bits(compiled(*inputs), case(*inputs, backend=backend))


def test_same_bits_on_every_run_and_inputs_untouched(op):
    _, inputs, grad_out = op
    before = [x.clone() for x in (*inputs, grad_out)]
    assert_same_bits(outputs_and_gradients(*op), outputs_and_gradients(*op))
    assert_same_bits([*inputs, grad_out], before)


def test_an_input_changed_in_place_is_noticed(op):
    case, inputs, grad_out = op
    inputs = [x.requires_grad_().clone() for x in inputs]
    out = case(*inputs)
    for x in inputs:
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(grad_out)


def test_only_the_gradients_that_were_asked_for(op):
    case, inputs, grad_out = op
    for index, expected in enumerate(outputs_and_gradients(*op)[1:]):
        leaves = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
        with OurCalls() as recorded:
            case(*leaves).backward(grad_out)
        torch.testing.assert_close(leaves[index].grad, expected)
        assert all(leaf.grad is None for leaf in leaves if leaf is not leaves[index])
        for operator, _, grads in recorded.calls[1:]:
            takes_needs = any(argument.name == "needs" for argument in operator._schema.arguments)
            assert len(grads) == 1 or not takes_needs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(op, dtype):
    case, inputs, grad_out = op

    def under_autocast(*xs, backend="fused"):
        with torch.autocast(xs[0].device.type, dtype):
            return case(*xs, backend=backend)

    def reference(*xs):
        return under_autocast(*xs, backend="reference")

    # Values that the dtype holds, so that the float64 result starts from the same inputs.
    inputs, out_dtype = [x.to(dtype).float() for x in inputs], reference(*inputs).dtype
    assert_accurate(under_autocast, reference, inputs, grad_out.to(dtype).to(out_dtype))


def test_inference_mode(op):
    case, inputs, _ = op
    with torch.inference_mode():
        out = case(*(x.clone() for x in inputs))
    assert_same_bits([out], [case(*inputs)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, reentrant):
    case, inputs, grad_out = op
    leaves = [x.detach().requires_grad_() for x in inputs]
    checkpoint(case, *leaves, use_reentrant=reentrant).backward(grad_out)
    assert_same_bits([x.grad for x in leaves], outputs_and_gradients(*op)[1:])


def test_second_derivative_raises(op):
    case, inputs, grad_out = op
    leaves = [x.requires_grad_() for x in inputs]
    grad = torch.autograd.grad(case(*leaves), leaves[-1], grad_out, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="hmstunet"):
        (grad.square().sum() + leaves[-1].sum()).backward()


def test_forward_mode_raises(op):
    case, inputs, _ = op
    with pytest.raises(RuntimeError, match=r"jvp|setup_context"):
        torch.func.jvp(case, tuple(inputs), tuple(inputs))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        case(*inputs[:-1], forward_ad.make_dual(inputs[-1], inputs[-1].clone()))


def test_a_solver_has_no_gradient(solver):
    case, inputs = solver
    outputs = case(*(x.requires_grad_(x.is_floating_point()) for x in inputs))
    assert not any(x.requires_grad for x in outputs)


def test_an_operator_called_directly_refuses_to_be_differentiated(op):
    with OurCalls() as recorded:
        outputs_and_gradients(*op)
    operator, args, _ = recorded.calls[0]
    with pytest.raises(RuntimeError, match="has no derivative"):
        operator(*tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, args))
