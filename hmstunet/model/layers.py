"""PyTorch's and timm's layers on our kernels, over the same weights and under the same keys."""

from timm.layers import LayerNorm2d
from torch import Tensor, nn

from hmstunet_kernels import Backend, backend_for
from hmstunet_kernels.layer_norm.op import layer_norm
from hmstunet_kernels.pointwise.op import pointwise
from hmstunet_kernels.relu_norm.op import relu_batch_norm


class MapNorm(LayerNorm2d):
    backend: Backend

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for("layer_norm", self.backend, x.device)
        y = layer_norm(x.permute(0, 2, 3, 1), self.weight, self.bias, eps=self.eps, backend=backend)
        return y.permute(0, 3, 1, 2)


class PatchConv(nn.Conv2d):
    """A convolution whose windows don't overlap, and so a linear layer over patches."""

    backend: Backend

    @staticmethod
    def can_replace(conv: nn.Module) -> bool:
        return (
            type(conv) is nn.Conv2d
            and conv.kernel_size == conv.stride
            and (conv.padding, conv.dilation, conv.groups) == ((0, 0), (1, 1), 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        backend = backend_for("pointwise", self.backend, x.device)
        if backend == "reference":
            return super().forward(x)
        patches, (down, across) = x.permute(0, 2, 3, 1), self.kernel_size
        if (down, across) != (1, 1):
            rows, columns = x.shape[2] // down, x.shape[3] // across
            if (rows * down, columns * across) != x.shape[2:]:
                return super().forward(x)
            patches = patches.unflatten(2, (columns, across)).unflatten(1, (rows, down))
            patches = patches.transpose(2, 3).flatten(3)
        weight = self.weight.permute(0, 2, 3, 1).flatten(1)  # A view, as it is channels-last.
        return pointwise(patches, weight, self.bias, backend=backend).permute(0, 3, 1, 2)


def relu_then_norm(x: Tensor, norm: nn.BatchNorm2d, backend: Backend) -> Tensor:
    """`norm(x.relu())`. The kernel is for a plain BatchNorm that takes the batch's statistics."""
    backend = backend_for("relu_norm", backend, x.device)
    mean, variance, momentum = norm.running_mean, norm.running_var, norm.momentum
    fusable = backend != "reference" and type(norm) is nn.BatchNorm2d and norm.training
    if not fusable or mean is None or variance is None or momentum is None:
        return norm(x.relu())
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    rows, options = x.permute(0, 2, 3, 1), {"momentum": momentum, "eps": norm.eps}
    y = relu_batch_norm(rows, norm.weight, norm.bias, (mean, variance), **options, backend=backend)
    return y.permute(0, 3, 1, 2)


def use_our_layers(model: nn.Module, backend: Backend) -> None:
    """Each subclass changes `forward` alone, so a layer can become one in place."""
    if backend == "reference":
        return
    for module in model.modules():
        if PatchConv.can_replace(module):
            module.__class__ = PatchConv
        elif type(module) is LayerNorm2d and module.weight is not None and module.bias is not None:
            module.__class__ = MapNorm
        else:
            continue
        module.backend = backend  # type: ignore[assignment]
