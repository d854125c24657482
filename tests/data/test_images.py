import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from hmstunet.data.images import Resize, open_image, read_header
from hmstunet.errors import InputError
from tests.toys import as_stored, crowd_photo, exif, save_photo

PHOTO = crowd_photo((50, 30))
GREY = PHOTO.convert("L")


def assert_same(image, expected):
    np.testing.assert_array_equal(np.asarray(image), np.asarray(expected.convert("RGB")))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "photo"), [("a.png", PHOTO), ("a.tif", GREY), ("a.webp", PHOTO)])
def test_exif_rotation_is_undone(tmp_path, name, photo, orientation):
    as_stored(photo, orientation).save(tmp_path / name, exif=exif(orientation), lossless=True)
    assert read_header(tmp_path / name)[:2] == (photo.size, orientation)
    assert_same(open_image(tmp_path / name), photo)


def test_a_callers_image_is_turned_but_not_changed(tmp_path):
    as_stored(PHOTO, 6).save(tmp_path / "a.png", exif=exif(6))
    with Image.open(tmp_path / "a.png") as image:
        assert_same(open_image(image), PHOTO)
        assert image.size == (30, 50)


@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("grey.png", GREY, GREY),
        ("grey-alpha.png", GREY.convert("LA"), GREY),
        ("16.png", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
        (
            "16.tiff",
            Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")),
            GREY,
        ),
        ("32.tiff", Image.fromarray(np.asarray(GREY).astype(np.int32) * 257), GREY),
        ("float.tiff", Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), GREY),
        ("alpha.png", PHOTO.convert("RGBA"), PHOTO),
        ("palette.gif", PHOTO.quantize(), PHOTO.quantize()),
        ("cmyk.tiff", PHOTO.convert("CMYK"), PHOTO),
        ("人群 صورة.PNG", PHOTO, PHOTO),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_of_saving_gives_the_same_pixels(tmp_path, name, saved, expected):
    saved.save(tmp_path / name)
    assert_same(open_image(tmp_path / name), expected)


def test_what_is_wholly_transparent_is_not_seen():
    pixels = np.array(PHOTO.convert("RGBA"))
    pixels[:, :20, 3] = 0
    seen = np.asarray(open_image(Image.fromarray(pixels)))
    assert (seen[:, :20] == 255).all()
    assert (seen[:, 20:] == pixels[:, 20:, :3]).all()


@pytest.mark.parametrize("array", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8)])
def test_other_arrays_are_refused(array):
    with pytest.raises(InputError, match=r"uint8 RGB \[H, W, 3\]"):
        open_image(array)


def test_broken_files_are_named(tmp_path):
    whole = save_photo(tmp_path / "whole.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.jpg").write_text("no photo")
    for name, cause in {"cut": "truncated", "text": "not an image", "gone": "No such file"}.items():
        with pytest.raises(InputError, match=f"{name}.jpg: .*{cause}"):
            open_image(tmp_path / f"{name}.jpg")


def test_the_size_limit_is_ours_and_is_read_from_the_header(tmp_path):
    def claiming(width, height):
        content = bytearray(save_photo(tmp_path / "a.png", exif=exif(1)).read_bytes())
        content[16:24] = struct.pack(">II", width, height)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        (tmp_path / "a.png").write_bytes(content)
        return tmp_path / "a.png"

    pillows_limit = Image.MAX_IMAGE_PIXELS
    assert read_header(claiming(25_000, 10_000)).size == (25_000, 10_000)
    with pytest.raises(InputError, match=r"25001 x 10000.*250 megapixels"):
        open_image(claiming(25_001, 10_000))
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("resize", "size", "expected"),
    [
        (Resize(), (9, 5), (9, 5)),
        (Resize(512, 2048), (600, 300), (1024, 512)),
        (Resize(512, 2048), (4096, 6000), (2048, 3000)),
        (Resize(512, 2048), (3000, 1000), (3000, 1000)),
        (Resize(384, long_side=1920), (960, 600), (1920, 1200)),
        (Resize(384, long_side=1920), (7680, 768), (3840, 384)),
    ],
)
def test_resize_rules(resize, size, expected):
    assert resize(size) == expected
