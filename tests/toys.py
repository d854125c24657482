"""Small models, data and a way to run commands, shared by the tests of the application."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from hmstunet.checkpoint import Header, save_checkpoint
from hmstunet.cli import main
from hmstunet.data.loader import Batch
from hmstunet.data.synthetic import draw_crowd, write_crowds
from hmstunet.model import HMSTUNet

TINY = {
    "encoder": "test_convnext",
    "decoder_width": 8,
    "msvit_strides": (32,),
    "dcab_strides": (16,),
}
TINY_FLAGS = [
    *("--encoder", "test_convnext", "--no-pretrained", "--decoder-width", "8"),
    *("--msvit-strides", "32", "--dcab-strides", "16", "--crop", "64", "--batch-size", "2"),
    *("--device", "cpu"),
]


def tiny_model(seed=0, **options):
    torch.manual_seed(seed)
    return HMSTUNet(**TINY | options)


def lively_model(**options):
    """An untrained model whose density varies with the photo."""
    model = tiny_model(**options)
    last = [module for module in model.head.modules() if isinstance(module, torch.nn.Conv2d)][-1]
    torch.nn.init.uniform_(last.weight, 0, 0.5)
    return model


def random_batch(heads=(5, 0, 40, 12), side=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (len(heads), side, side, 3), dtype=torch.uint8, generator=generator)
    points = side * torch.rand(sum(heads), 2, generator=generator)
    return Batch(images, points, torch.tensor([0, *heads]).cumsum(0))


def crowd_photo(size=(150, 100), seed=0):
    return draw_crowd(np.random.default_rng(seed), size, 30)[0]


def save_photo(path, size=(150, 100), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    crowd_photo(size, seed).save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def as_stored(upright, orientation):
    """The pixels that a camera stores, so that this EXIF orientation shows them upright."""
    undo = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
    undo |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}
    return upright.transpose(Image.Transpose[undo[orientation]]) if orientation > 1 else upright


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        [line] = self.lines
        return line

    def succeeded(self):
        assert self.code == 0, self.err
        return self

    def failed_with(self, *phrases):
        """The command failed, with one error line that holds every phrase."""
        [error] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.code != 0 and all(str(phrase) in error for phrase in phrases), error
        return True


@pytest.fixture
def cli(capsys):
    """Runs a command in this process."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    model = lively_model()
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_checkpoint(path, model, Header(model.config, tile=64))
    return path


@pytest.fixture(scope="session")
def crowds(tmp_path_factory):
    """A folder of labelled photos: 6 to train, 3 to validate and 3 to test."""
    root = tmp_path_factory.mktemp("crowds")
    for seed, (split, count) in enumerate({"train": 6, "val": 3, "test": 3}.items()):
        write_crowds(root / split, count, size=(96, 72), most_people=30, seed=seed)
    return root


def crowd_frames(count):
    return [np.asarray(crowd_photo((64, 48), seed)) for seed in range(count)]
