"""The ConvNeXt block: registered ops, the autograd Function and the public function."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import backend as backends
from ..backend import Backend
from ..checks import autocast_off, check_real, check_tensor, compute_dtype, is_training
from ..choices import run_reference
from ..declaration import REFERENCE
from ..depthwise.op import check_depthwise
from ..registry import delivered, register, spread
from .declaration import CONVNEXT_BLOCK, Shape
from .problem import Block, Outputs, Settings, out_dtype
from .reference import Weights, block_reference


def _unpack(inputs: Sequence[Any], settings: Sequence[Any]) -> Block:
    """`inputs` holds x, its 16-bit copy or None, the samples' scales and the weights."""
    x, low, sample_scale, *weights = inputs
    return Block(x, x if low is None else low, sample_scale, Weights(*weights), Settings(*settings))


def _new_outputs(block: Block) -> Outputs:
    x, settings = block.x, block.settings
    out = x.new_empty(x.shape, dtype=out_dtype(x, block.weights, settings.dtype))
    low = x.new_empty(x.shape, dtype=settings.dtype) if settings.hand_on else None
    saved = backends.launcher(__package__, x.device).new_saved(block) if settings.save else []
    return Outputs(out, low, saved)


def _flat(outputs: Outputs) -> list[Tensor]:
    return [outputs.out, *([] if outputs.low is None else [outputs.low]), *outputs.saved]


@register(
    "convnext_block_forward", fake=lambda inputs, *rest: _flat(_new_outputs(_unpack(inputs, rest)))
)
def convnext_block_forward(
    inputs: Sequence[Tensor | None],
    eps: float,
    dtype: torch.dtype,
    approximate: str,
    plan: str,
    save: bool,
    hand_on: bool,
) -> list[Tensor]:
    """The output, its copy if that is to be handed on, and what the backward needs."""
    block = _unpack(inputs, (eps, dtype, approximate, plan, save, hand_on))
    outputs = _new_outputs(block)
    if outputs.out.numel():
        with autocast_off(block.x.device):
            backends.launcher(__package__, block.x.device).forward(block, outputs)
    return _flat(outputs)


def _like_gradients(inputs: Sequence[Any]) -> list[Any]:
    """What each gradient takes its shape and dtype from, in the order of `Gradients`."""
    x, low, _, *weights = inputs
    return [x, x if low is None else low, *weights]


def _new_gradients(
    grad_out: Tensor,
    _: object,
    inputs: Sequence[Any],
    __: object,
    needs: Sequence[bool],
    *___: object,
) -> list[Tensor]:
    pairs = zip(_like_gradients(inputs), needs, strict=True)
    return [x.new_empty(x.shape) for x, need in pairs if need]


@register("convnext_block_backward", fake=_new_gradients)
def convnext_block_backward(
    grad_out: Tensor,
    grad_low: Tensor | None,
    inputs: Sequence[Tensor | None],
    saved: Sequence[Tensor],
    needs: Sequence[bool],
    eps: float,
    dtype: torch.dtype,
    approximate: str,
    plan: str,
) -> list[Tensor]:
    if not grad_out.numel():
        return [grad.zero_() for grad in _new_gradients(grad_out, None, inputs, None, needs)]
    block = _unpack(inputs, (eps, dtype, approximate, plan, True, False))
    launcher = backends.launcher(__package__, grad_out.device)
    with autocast_off(grad_out.device):
        if not saved:  # The block was checkpointed.
            again = block._replace(x=block.low)  # Its output is not used.
            outputs = _new_outputs(again)
            launcher.forward(again, outputs)
            saved = outputs.saved
        total, low, weights = launcher.backward(block, saved, grad_out, grad_low, needs[1:])
    return delivered([total, low, *weights], _like_gradients(inputs), needs)


class ConvNeXtBlockFunction(torch.autograd.Function):
    """Saves the convolution's input, its normalised output and perhaps fc1's output.

    Under autocast on a GPU, x comes with a 16-bit copy, which is an input like any other: the
    residual's gradient goes to x, and the convolution's to the copy. The block before adds the two
    in a kernel that it runs anyway.
    """

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        x, low, *rest = inputs
        results = convnext_block_forward(inputs, *settings)
        outputs = 1 + Settings(*settings).hand_on
        ctx.save_for_backward(x if low is None else low, *rest, *results[outputs:])
        ctx.x_dtype = x.dtype
        ctx.settings, ctx.has_copy, ctx.count = settings, low is not None, len(rest)
        return tuple(results[:outputs])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_low: Tensor | None = None) -> tuple[Any, ...]:
        source, *tensors = ctx.saved_tensors
        x = source.new_empty((), dtype=ctx.x_dtype).expand_as(source) if ctx.has_copy else source
        inputs = [x, source if ctx.has_copy else None, *tensors[: ctx.count]]
        _, x_needs, low_needs, _, *weight_needs = ctx.needs_input_grad
        needs = [x_needs and grad_low is not None, low_needs if ctx.has_copy else x_needs]
        needs += weight_needs
        grads = convnext_block_backward(
            grad_out, grad_low, inputs, tensors[ctx.count :], needs, *ctx.settings[:4]
        )
        total, through_convolution, *weights = spread(grads, needs)
        if not ctx.has_copy:
            return None, through_convolution, None, None, *weights
        return None, grad_out if total is None else total, through_convolution, None, *weights


class Stream(NamedTuple):
    """The residual stream between the blocks of a stage."""

    x: Tensor
    low: Tensor | None = None
    """x in the dtype of autocast, where a block has written that too."""


def convnext_block(
    x: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    fc1_weight: Tensor,
    fc1_bias: Tensor,
    fc2_weight: Tensor,
    fc2_bias: Tensor,
    scale: Tensor | None = None,
    sample_scale: Tensor | None = None,
    *,
    eps: float = 1e-6,
    approximate: Literal["none", "tanh"] = "none",
    checkpointing: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """`x + sample_scale * scale * fc2(gelu(fc1(layer_norm(depthwise(x)))))`, as one op.

    The convolution is zero-padded to keep the size. The kernels give
    first derivatives in reverse mode; any other derivative raises.

    Args:
        x: [B, H, W, C].
        conv_weight: [C, 1, k, k], with k odd.
        conv_bias, norm_weight, norm_bias: [C].
        fc1_weight, fc1_bias: [hidden, C] and [hidden].
        fc2_weight, fc2_bias: [C, hidden] and [C].
        scale: The layer scale [C], or None.
        sample_scale: A factor for each sample [B], as stochastic depth draws them, or None. It
            has no gradient.
        eps: Added to LayerNorm's variance.
        approximate: GELU's form, as in `F.gelu`. By default it is the exact one.
        checkpointing: Save only x, and run the block again in the backward.
        backend: "auto", "fused" or "reference".

    Returns:
        [B, H, W, C]. Under autocast the branch computes in its dtype, and the sum is in the widest
        of that, x's and the scale's.
    """
    weights = Weights(
        conv_weight,
        conv_bias,
        norm_weight,
        norm_bias,
        fc1_weight,
        fc1_bias,
        fc2_weight,
        fc2_bias,
        scale,
    )
    options: dict[str, Any] = {"eps": eps, "checkpointing": checkpointing, "backend": backend}
    options["approximate"] = approximate
    return advance(Stream(x), weights, sample_scale, hand_on=False, **options).x


def advance(
    stream: Stream,
    weights: Weights,
    sample_scale: Tensor | None,
    *,
    hand_on: bool,
    eps: float,
    approximate: str = "none",
    checkpointing: bool,
    backend: Backend,
) -> Stream:
    """`convnext_block` inside a stage. With `hand_on`, the next block need not cast its input."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    x = stream.x
    shape, dtype = _check(x, weights, sample_scale, eps), compute_dtype(x)
    plan = backends.choose(CONVNEXT_BLOCK, shape, (x, *weights), dtype, backend)
    if plan == REFERENCE:

        def reference(x: Tensor, *weights: Any) -> Tensor:
            with autocast_off(x.device):
                return block_reference(x, Weights(*weights), sample_scale, eps, dtype, approximate)

        return Stream(run_reference(reference, x, *weights, checkpointing=checkpointing))

    low = None
    if backends.kernel_family(x.device) == "cuda":
        low = x.to(dtype) if stream.low is None else stream.low
        # Dynamo refuses one tensor as two inputs.
        low = x.view_as(x) if low is x else low
    hand_on = hand_on and low is not None and out_dtype(x, weights, dtype) != dtype
    settings = (
        eps,
        dtype,
        approximate,
        plan,
        is_training((x, *weights)) and not checkpointing,
        hand_on,
    )
    return Stream(*ConvNeXtBlockFunction.apply(settings, x, low, sample_scale, *weights))


def _check(x: Tensor, weights: Weights, sample_scale: Tensor | None, eps: float) -> Shape:
    size = check_depthwise(x, {name: getattr(weights, name) for name in Weights._fields[:4]})
    (batch, height, width, channels), device = x.shape, x.device
    check_tensor("fc1_weight", weights.fc1_weight, ("hidden", channels), device)
    hidden = weights.fc1_weight.shape[0]
    check_tensor("fc1_bias", weights.fc1_bias, (hidden,), device)
    check_tensor("fc2_weight", weights.fc2_weight, (channels, hidden), device)
    check_tensor("fc2_bias", weights.fc2_bias, (channels,), device)
    if hidden == 0 or channels == 0:
        raise ValueError(f"fc1_weight must not be empty, got [{hidden}, {channels}]")
    if weights.scale is not None:
        check_tensor("scale", weights.scale, (channels,), device)
    if sample_scale is not None:
        check_tensor("sample_scale", sample_scale, (batch,), device)
        if sample_scale.requires_grad:
            raise ValueError("sample_scale has no gradient, and must not require one; detach it")
    check_real("eps", eps, above=0)
    return Shape(batch, height, width, channels, hidden, size, weights.scale is not None)
