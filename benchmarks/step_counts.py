"""What one bf16 training step would do on a GPU: `python -m benchmarks.step_counts`. Needs no GPU.

These are counts of bytes, launches and saved memory, and no timings. The step is the default
model's, with its loss and its optimiser.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from benchmarks import networks, tables
from benchmarks.shapes import crowd
from harness.kernel_counts import counting
from hmstunet import DMCountLoss, HMSTUNet
from hmstunet.data.loader import Batch
from hmstunet.model import ModelConfig
from hmstunet.training.step import TrainStep, make_optimizer
from hmstunet_kernels import choices
from hmstunet_kernels.convnext_block.declaration import GPU_PLANS
from hmstunet_kernels.declaration import Images

IMAGES = Images(2, 1024, 1024)
_BLOCKS_TRACED = 3  # Inductor would take many minutes over a stage's 27 blocks, which are alike.

type Counted = tuple[list[Any], int]
"""The kernels, and the bytes that the forward saves."""


def count_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Images) -> Counted:
    """The second step, since the first also makes the optimiser's state."""
    points, offsets = (x.cpu() for x in crowd(images))
    batch = Batch(torch.empty(*images, 3, dtype=torch.uint8), points, offsets)
    step = TrainStep(model, DMCountLoss(), optimizer, precision="bf16")
    saved = []
    with counting():
        step(batch)
        optimizer.zero_grad()
    with counting() as count:
        hook = model.register_forward_hook(lambda *_: saved.append(count.live_bytes()))
        step(batch)
        hook.remove()
    return count.kernels, saved[0]


def count_plan(plan: str, images: Images = IMAGES, encoder: str = ModelConfig.encoder) -> Counted:
    with torch.device("meta"):
        model = HMSTUNet(encoder)
    model.to_empty(device="cpu")
    with choices.forcing("convnext_block", plan):
        return count_step(model, make_optimizer(model, 1e-5), images)


class _Decoder(nn.Module):
    """All that follows the MSViT and DCAB blocks, whose outputs it takes in pairs."""

    def __init__(self, model: HMSTUNet) -> None:
        super().__init__()
        self.decoder, self.head = model.decoder, model.head

    def forward(self, *halves: Tensor) -> Tensor:
        return self.head(self.decoder([torch.cat(halves[i : i + 2], 1) for i in (0, 2, 4)]))


class _NoNetwork(nn.Module):
    """Gives a density from nothing, which leaves the loss and the optimiser to be counted."""

    def __init__(self, model: HMSTUNet) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> Tensor:
        for parameter in self.parameters():
            parameter.grad = torch.empty_like(parameter)
        batch, _, height, width = image.shape
        return torch.empty(batch, 1, height // 8, width // 8, requires_grad=True)


def _pieces(model: HMSTUNet, images: Images) -> Iterator[tuple[nn.Module, list[Tensor], int]]:
    """Each piece of the network, its inputs, and how often it occurs. This takes `model` apart."""

    def new(channels: int, stride: int, dtype: torch.dtype = torch.float32) -> Tensor:
        x = torch.empty(*images.at(stride), channels, dtype=dtype).permute(0, 3, 1, 2)
        return x.requires_grad_(stride > 1)

    maps = list(zip(model.encoder.widths, (8, 16, 32), strict=True))
    for stage, (channels, stride) in zip(model.stages, maps, strict=True):
        for branch in stage.get_submodule("branches").children():
            yield branch, [new(channels, stride)], 1
    halves = [new(channels // 2, stride, torch.bfloat16) for channels, stride in maps for _ in "ab"]
    yield _Decoder(model), halves, 1
    deepest = model.encoder.backbone.stages_2
    blocks, deepest.blocks = deepest.blocks, deepest.blocks[:_BLOCKS_TRACED]
    yield deepest.blocks, [new(*maps[1])], len(blocks) // _BLOCKS_TRACED - 1
    yield model.encoder, [new(3, 1)], 1


def count_compiled_step(images: Images = IMAGES) -> Counted:
    """The benchmarks' compiled rival, piece by piece. It is given our own loss and optimiser."""
    from harness.inductor_counts import count_compiled

    model = networks.network("compiled", convolving=False).cpu()
    kernels, saved = count_step(_NoNetwork(model), make_optimizer(model, 1e-5), images)[0], 0
    for module, inputs, times in _pieces(model, images):
        own, kept = count_compiled(module, inputs)
        kernels, saved = kernels + times * own, saved + times * kept
    return kernels, saved


def totals(kernels: Sequence[Any], saved: int) -> dict[str, Any]:
    return {
        "gb": round(sum(kernel.bytes for kernel in kernels) / 1e9, 1),
        "launches": sum(kernel.launches for kernel in kernels),
        "saved_mib": round(saved / 2**20),
    }


def main(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    compiled: Annotated[bool, typer.Option(help="Count torch.compile too: a few minutes.")] = True,
    kernels_of: Annotated[str | None, typer.Option(help="List this plan's kernels.")] = None,
) -> None:
    """Count one step on 2 x 1024 x 1024. `fused` is the plan that moves the fewest bytes."""
    if kernels_of is not None:
        if kernels_of not in GPU_PLANS:
            raise typer.BadParameter(f"no plan {kernels_of!r}; choose from {', '.join(GPU_PLANS)}")
        moved: Counter[str] = Counter()
        launches: Counter[str] = Counter()
        for kernel in count_plan(kernels_of)[0]:
            moved[kernel.name] += kernel.bytes
            launches[kernel.name] += kernel.launches
        lines = [[name, f"{size / 1e9:.2f}", launches[name]] for name, size in moved.most_common()]
        print(tables.table(["Kernel", "GB", "Launches"], lines))
        return
    counts = {plan: totals(*count_plan(plan)) for plan in GPU_PLANS}
    counts = {"fused": min(counts.values(), key=lambda row: row["gb"]), **counts}
    if compiled:
        counts["compiled"] = totals(*count_compiled_step())
    print(json.dumps(counts) if as_json else tables.step_counts_table(counts))


if __name__ == "__main__":
    typer.run(main)
