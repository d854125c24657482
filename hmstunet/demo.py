"""The whole product in a minute or two, with no download: draw crowds, train, count, compare."""

import shutil
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import torch
from PIL import Image

from hmstunet.data.dataset import Sample
from hmstunet.data.images import open_image
from hmstunet.data.layouts import open_dataset
from hmstunet.data.synthetic import write_crowds
from hmstunet.devices import World
from hmstunet.doctor import time_ops
from hmstunet.errors import InputError
from hmstunet.inference.counter import CrowdCounter
from hmstunet.inference.evaluate import evaluate
from hmstunet.inference.pictures import heat_map, with_caption
from hmstunet.training.config import from_recipe
from hmstunet.training.experiment import train
from hmstunet.training.folder import RunFolder, locked, visible_names
from hmstunet_kernels import Backend

_PHOTOS = {"train": 128, "val": 16, "test": 32}
_MARKER = ".hmstunet-demo"


def run_demo(out: Path, steps: int, device: torch.device, backend: Backend) -> None:
    """Write `out/photos`, `out/run` and `out/demo.png`, in place of an earlier demo's."""
    photos, run, picture = out / "photos", RunFolder(out / "run"), out / "demo.png"
    ours = {photos.name, run.path.name, picture.name}
    if (taken := visible_names(out) & ours) and not (out / _MARKER).exists():
        raise InputError(f"{out / min(taken)}: is not from an earlier demo; choose another --out")

    with locked(out), TemporaryDirectory() as cache_dir:
        (out / _MARKER).touch()
        if run.path.exists():
            shutil.rmtree(run.path)
        for seed, (split, count) in enumerate(_PHOTOS.items()):
            write_crowds(photos / split, count, seed=seed)
        dataset = open_dataset(photos)
        config = from_recipe(
            "custom",
            encoder="test_convnext",
            pretrained=False,
            decoder_width=32,
            crop=128,
            max_steps=steps,
            lr=1e-3,
            val_every=3,
            device=str(device),
            backend=backend,
            cache_dir=Path(cache_dir),
        )
        train([dataset], run.path, config, device, World())

    counter = CrowdCounter.load(run.best, device=device, backend=backend)
    held_out = dataset.samples("test")
    guess = mean(sample.heads for sample in dataset.samples("train"))
    print(f"MAE on {len(held_out)} held-out images")
    print(f"  {'HMSTUNet':<24}{evaluate(counter, held_out).mae:8.1f}")
    print(f"  {'always guess the mean':<24}{mean(abs(s.heads - guess) for s in held_out):8.1f}")

    print(f"{f'Ops on {device}':<26}{'fused':>11}{'reference':>12}")
    for name, rounds in time_ops(device).items():
        fused, reference = (1e3 * median(seconds) for seconds in rounds)
        print(f"  {name:<24}{fused:8.2f} ms{reference:9.2f} ms{reference / fused:7.1f}x")

    _contact_sheet(counter, sorted(held_out, key=lambda s: s.heads)[4::8]).save(picture)
    print(f"Picture: {picture}")
    print(f"Try: hmstunet predict {held_out[0].path} --weights {run.best}")


def _contact_sheet(counter: CrowdCounter, samples: list[Sample]) -> Image.Image:
    """Photos with their true counts, above their heat maps."""
    width, height = samples[0].size
    gap = 4
    sheet = Image.new("RGB", (len(samples) * (width + gap) - gap, 2 * height + gap), "white")
    for column, sample in enumerate(samples):
        photo, left = open_image(sample.path), column * (width + gap)
        sheet.paste(heat_map(photo, counter(photo)), (left, height + gap))
        sheet.paste(with_caption(photo, f"{sample.heads} people"), (left, 0))
    return sheet
