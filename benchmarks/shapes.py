"""The sizes that are timed, in named sets."""

import torch

from benchmarks.timing import DEVICE
from hmstunet_kernels.declaration import Images

ON_GPU = DEVICE.type == "cuda"
STAGES = {8: 192, 16: 384, 32: 768}  # The default model's channels at each stride.


def _square(batch: int, side: int) -> Images:
    return Images(batch, side, side)


_ODD = Images(3, 600, 872)
INPUTS = {
    "quick": [_square(8, 512)],
    "large": [_square(8, 512), _square(1, 2048)],
    "standard": [
        *(_square(8, side) for side in (256, 512)),
        *(_square(1, side) for side in (512, 1024, 2048)),
        _ODD,
    ],
    "full": [
        *(_square(batch, side) for side in (256, 512, 1024, 2048) for batch in (1, 8)),
        _ODD,
        Images(1, 1080, 1920),
    ],
}
# A CPU takes seconds over what a GPU does in milliseconds, so its batches are smaller.
_STEP_BATCHES = {256: 8, 512: 8, 1024: 2, 2048: 1} if ON_GPU else {256: 4, 512: 1, 1024: 1, 2048: 1}
_STEP_CROPS = {"quick": [256], "large": [256, 1024]}


def step_inputs(name: str) -> list[Images]:
    return [_square(_STEP_BATCHES[side], side) for side in _STEP_CROPS.get(name, _STEP_BATCHES)]


def passes(name: str) -> list[str]:
    """Training's, and in the longer sets the forward pass alone too."""
    return ["both"] if name in ("quick", "large") else ["forward", "both"]


def dtypes(name: str) -> list[torch.dtype]:
    """The dtype that training uses on this device; the full set adds the other."""
    both = [torch.bfloat16, torch.float32] if ON_GPU else [torch.float32, torch.bfloat16]
    return both if name == "full" else both[:1]


def crowd(size: Images, mean_heads: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Points and offsets for a ragged batch. Heads cluster, as in photos.

    By default a 256 px crop has ShanghaiTech A's 211 heads, and four times the pixels have three
    times the heads.
    """
    generator = torch.Generator().manual_seed(0)
    mean = mean_heads or 211 * (size.height * size.width / 256**2) ** 0.8
    shares = torch.linspace(0.2, 1.8, size.batch) if size.batch > 1 else torch.ones(1)
    offsets = torch.cat([torch.zeros(1), (shares * mean).cumsum(0)]).long()
    total = int(offsets[-1])
    centres = torch.rand(12, 2, generator=generator)
    places = centres[torch.randint(12, (total,), generator=generator)]
    places = (places + 0.12 * torch.randn(total, 2, generator=generator)) % 1
    return (places * torch.tensor([size.width, size.height])).to(DEVICE), offsets.to(DEVICE)
