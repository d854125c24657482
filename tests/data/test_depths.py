"""Photos count as they were meant, whatever their file's depth or kind."""

import os
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from hmstunet.data.images import open_image, read_header
from hmstunet.data.layouts import open_dataset
from hmstunet.errors import InputError
from tests.toys import as_stored, crowd_photo, exif, save_photo

GREY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOUR = np.stack([GREY, GREY.T, 255 - GREY], axis=2)


def deepened(pixels, bits):
    return (pixels.astype(float) * (2**bits - 1) / 255).round().astype(np.uint16)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_grey_in_a_16_bit_file(tmp_path, bits, suffix):
    Image.fromarray(deepened(GREY, bits)).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(np.asarray(open_image(path))[..., 0], GREY)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_colour_in_a_16_bit_file(tmp_path, bits):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in deepened(COLOUR, bits))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    np.testing.assert_array_equal(open_image(tmp_path / "a.png"), COLOUR)


@pytest.mark.parametrize("white", [1, 255, 4095])
def test_floats_that_overshoot_their_white(tmp_path, white):
    values = GREY.astype(np.float32) * white / 255
    values[-1, -1] *= 1.04
    Image.fromarray(values).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(np.asarray(open_image(tmp_path / "a.tif"))[..., 0], GREY)


def test_heic_is_upright_and_labels_on_its_stored_pixels_are_turned(tmp_path):
    pytest.importorskip("pillow_heif").register_heif_opener()
    upright = crowd_photo((64, 96))
    as_stored(upright, 6).save(tmp_path / "a.heic", exif=exif(6).tobytes(), quality=95)
    assert read_header(tmp_path / "a.heic")[:2] == ((64, 96), 6)
    assert np.abs(np.asarray(open_image(tmp_path / "a.heic"), float) - upright).mean() < 5
    (tmp_path / "a.csv").write_text("x,y\n90,10\n")
    assert open_dataset(tmp_path).samples("all")[0].points.tolist() == [[54, 90]]


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.heic", "pillow_heif", "heic"), ("a.mp4", "av", "video")]
)
def test_a_missing_extra_gives_its_command(
    cli, weights, tmp_path, monkeypatch, name, module, extra
):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic" + bytes(20))
    outcome = cli("predict", tmp_path / name, "--weights", weights)
    assert outcome.failed_with(name, f"pip install -e '.[{extra}]'")


@pytest.mark.parametrize("suffix", ["gif", "tif", "webp"])
def test_several_frames_are_mentioned(cli, weights, tmp_path, suffix):
    crowd_photo().save(
        path := tmp_path / f"a.{suffix}", save_all=True, append_images=[crowd_photo(seed=1)]
    )
    assert "only the first is counted" in cli("predict", path, "--weights", weights).succeeded().err


def test_a_pipe_or_a_photo_too_large_for_memory_loses_no_other(cli, weights, tmp_path, monkeypatch):
    def short_of_memory(image, real=ImageOps.exif_transpose, **options):
        if image.width == 33:
            raise MemoryError
        return real(image, **options)

    for name in ("pipe.jpg", "pipe.mp4"):
        os.mkfifo(tmp_path / name)
    save_photo(tmp_path / "huge.jpg", (33, 33)), save_photo(tmp_path / "z.jpg")
    monkeypatch.setattr("PIL.ImageOps.exif_transpose", short_of_memory)
    outcome = cli("predict", tmp_path, "--weights", weights)
    assert outcome.code == 1 and "z.jpg" in outcome.out
    assert "huge.jpg: is too large for the memory" in outcome.err
    assert "pipe.jpg: is a pipe" in outcome.err


def test_a_pipe_among_the_labels_is_named(tmp_path):
    save_photo(tmp_path / "a.jpg")
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"a\.csv: is a pipe"):
        open_dataset(tmp_path).samples("all")


def test_a_sliver_is_refused_before_it_is_enlarged(cli, tmp_path):
    for name, size in (("a", (900, 1)), ("b", (90, 90))):
        (tmp_path / "data").mkdir(exist_ok=True)
        Image.new("RGB", size).save(tmp_path / f"data/{name}.png")
        (tmp_path / f"data/{name}.txt").touch()
    flags = ["--weights", "shipped", "--validate-on", "nothing", "--out", tmp_path / "run"]
    assert cli("train", tmp_path / "data", *flags).failed_with("a.png: is 900 x 1, too thin")


def test_control_characters_in_a_name_do_not_reach_the_terminal(cli, weights, tmp_path):
    save_photo(tmp_path / "a\x1b[2J\n.jpg")
    (tmp_path / "b\x1b]0;x\x07.jpg").write_text("no photo")
    for arguments in (["predict", "--weights", weights], ["check-data"], ["evaluate"]):
        outcome = cli(*arguments, tmp_path)
        assert "\\x1b" in outcome.out + outcome.err
        assert not set(outcome.out + outcome.err) & {"\x1b", "\x07"}
