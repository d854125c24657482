import json
import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hmstunet import CrowdCounter
from hmstunet.checkpoint import Header, History, load_model, load_state, save_checkpoint
from hmstunet.data.images import Resize
from hmstunet.errors import InputError, TrainingError
from tests.toys import tiny_model


def test_a_checkpoint_comes_back_whole(tmp_path):
    model = tiny_model(seed=3, mdca_kernel_size=3)
    header = Header(model.config, 128, Resize(384, 0, 1920), History(7, 2, ["a"], ["b"], 1.5))
    save_checkpoint(tmp_path / "a", model, header, {"extra": torch.arange(3)})
    loaded, loaded_header = load_model(tmp_path / "a", "reference")
    assert loaded_header == header
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert load_state(tmp_path / "a")["extra"].tolist() == [0, 1, 2]


def patterned(name, shape):
    """Values that follow from the name and shape alone, so that no file has to hold them."""
    if name.endswith("num_batches_tracked"):
        return torch.zeros(shape, dtype=torch.int64)
    values = (torch.arange(math.prod(shape)) * 37 + len(name)) % 101
    return ((values - 50) / 512 if len(shape) > 1 else (values + 28) / 128).view(shape)


def test_a_checkpoint_of_format_1_still_gives_its_count(tmp_path):
    """Never regenerate the JSON: if this fails, users' checkpoints no longer mean what they did."""
    frozen = json.loads(Path(__file__).with_name("checkpoint_v1.json").read_text())
    tensors = {name: patterned(name, shape) for name, shape in frozen["shapes"].items()}
    save_file(tensors, tmp_path / "a", {"hmstunet": json.dumps(frozen["metadata"])})
    photo = (torch.arange(70 * 90 * 3) ** 2 % 251).view(70, 90, 3).byte().numpy()
    density = CrowdCounter.load(tmp_path / "a", device="cpu")(photo).density
    assert density[4].tolist() == pytest.approx(frozen["density_row_4"], rel=1e-4)


def with_metadata(source, target, **changes):
    with safe_open(source, "pt") as file:
        metadata = json.loads(file.metadata()["hmstunet"])
    metadata |= {k: metadata[k] | v if isinstance(v, dict) else v for k, v in changes.items()}
    if metadata["format_version"] == 1:
        del metadata["crc32"]["header"]
    save_file(load_file(source), target, {"hmstunet": json.dumps(metadata)})


def in_format_1(source, target, **changes):
    with_metadata(source, target, format_version=1, **changes)


def flip_a_bit(source, target):
    content = bytearray(source.read_bytes())
    content[-5000] ^= 1
    target.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _, target: None, "no such checkpoint"),
        (lambda _, target: target.mkdir(), "is a folder"),
        (lambda source, target: target.write_bytes(source.read_bytes()[:-9]), "damaged"),
        (lambda _, target: torch.save({"a": torch.ones(1)}, target), "not a safetensors"),
        (lambda _, target: save_file({"a": torch.ones(1)}, target), "not an hmstunet checkpoint"),
        (flip_a_bit, "checksum"),
        (lambda *paths: with_metadata(*paths, format_version=3), "upgrade hmstunet"),
        (lambda *paths: with_metadata(*paths, resize={"long_side": 2}), "match its checksum"),
        (
            lambda *paths: in_format_1(*paths, resize={"long_side": 10**9}),
            "long_side is 1000000000",
        ),
        (lambda *paths: in_format_1(*paths, resize={"min_side": -4}), "min_side is -4"),
        (lambda *paths: with_metadata(*paths, tile=None), "description is unreadable"),
        (lambda *paths: in_format_1(*paths, model={"decoder_width": 9}), "do not fit"),
        (lambda *paths: in_format_1(*paths, model={"encoder": "hf-hub:a/b"}), "unknown encoder"),
    ],
)
def test_a_bad_checkpoint_is_named(weights, tmp_path, damage, message):
    damage(weights, tmp_path / "bad.safetensors")
    with pytest.raises(InputError, match=f"bad.safetensors: .*{message}"):
        load_model(tmp_path / "bad.safetensors")


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    model = tiny_model()
    next(model.parameters()).data[0] = torch.nan
    with pytest.raises(TrainingError, match="not finite"):
        save_checkpoint(tmp_path / "a", model, Header(model.config, 64))
    assert not list(tmp_path.iterdir())
