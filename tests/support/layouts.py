"""The same values in the memory layouts that callers really pass."""

import torch


def _reversed_axes(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def _misaligned(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _cropped(x):
    larger = x.new_full([n + 1 for n in x.shape], torch.nan if x.is_floating_point() else -1)
    return larger[tuple(slice(1, None) for _ in x.shape)].copy_(x)


def _every_other(x):
    return torch.stack([x, x + 1], dim=-1)[..., 0]


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": _reversed_axes,
    "misaligned": _misaligned,
    "cropped": _cropped,
    "every other": _every_other,
}
