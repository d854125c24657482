"""Photos as upright 8-bit RGB, however they were saved."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from hmstunet.console import log
from hmstunet.data.depth import eight_bits, with_low_bytes
from hmstunet.errors import InputError, cause_of
from hmstunet.extras import import_extra
from hmstunet.files import require_file

type Pixels = NDArray[np.uint8]  # [H, W, 3]
type Size = tuple[int, int]  # width, height
type ImageSource = str | os.PathLike[str] | Image.Image | Pixels

MAX_PIXELS = 250_000_000
# A photo is enlarged past this many pixels only up to this factor. Beyond both it is a sliver.
_LARGE, _MOST_ENLARGEMENT = 4_000_000, 16
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
    | {".avif", ".jp2", ".ppm", ".pgm", ".heic", ".heif", ".hif"}
)
_limit_lock = threading.RLock()


@dataclass(frozen=True)
class Resize:
    """How photos are scaled before the network sees them. 0 turns a rule off."""

    min_side: int = 0  # the short side is at least this; it overrides the other two
    max_side: int = 0  # the short side is at most this
    long_side: int = 0  # the long side becomes this

    def __call__(self, size: Size) -> Size:
        scale = self.long_side / max(size) if self.long_side else 1.0
        if self.max_side:
            scale = min(scale, self.max_side / min(size))
        scale = max(scale, self.min_side / min(size))
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


class ImageHeader(NamedTuple):
    size: Size  # upright
    orientation: int  # EXIF's: 1 if the pixels are stored upright, 5 to 8 if on their side
    pixels_per_unit: float = 0  # a TIFF's, in which ImageJ then measures


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def read_header(path: Path) -> ImageHeader:
    """A photo's size and orientation, without decoding it."""
    with _opened(path) as image:
        # pillow-heif turns a photo as it opens it, resets the tag, and keeps the old one here.
        exif = image.getexif()
        tag = image.info.get("original_orientation") or exif.get(ExifTags.Base.Orientation, 1)
        orientation = int(tag) if tag in range(1, 9) else 1
        turned = orientation >= 5 and image.format not in ("TIFF", "HEIF")  # whose size is upright
        resolution = exif.get(ExifTags.Base.XResolution, 0) if image.format == "TIFF" else 0
        size = (image.height, image.width) if turned else image.size
        return ImageHeader(size, orientation, float(resolution))


def open_image(source: ImageSource) -> Image.Image:
    """A file, a PIL image or a uint8 RGB array as an upright RGB image. The source is unchanged."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3:
            raise InputError(
                f"an image array must be uint8 RGB [H, W, 3], got {source.dtype} {source.shape}"
            )
        _check_size("the array", (source.shape[1], source.shape[0]))
        return Image.fromarray(source)
    if isinstance(source, Image.Image):
        _check_size("the image", source.size)
        return _to_rgb(ImageOps.exif_transpose(source))
    path = Path(source)
    with _opened(path) as image:
        # A phone's JPEG carries previews and gain maps as further frames.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            log.warning(f"{path}: has several frames, and only the first is counted")
        deep = with_low_bytes(image, lambda: _opened(path))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(deep(image))


def open_upright(path: Path) -> Image.Image:
    """A file as an upright image in its own mode."""
    with _opened(path) as image:
        return ImageOps.exif_transpose(image)


def resized_pixels(image: Image.Image, size: Size) -> Pixels:
    """An RGB image at `size`, as a read-only array."""
    if size != image.size:
        image = image.resize(size, Image.Resampling.BICUBIC)
    return np.asarray(image)


def check_resize(name: object, size: Size, resized: Size) -> None:
    if (
        resized[0] * resized[1] > _LARGE
        and resized[1] > _MOST_ENLARGEMENT * size[1]
        and max(size) > _MOST_ENLARGEMENT * min(size)
    ):
        raise InputError(
            "{}: is {} x {}, too thin to use: it would be enlarged to {} x {}".format(
                name, *size, *resized
            )
        )
    _check_size(f"{name}, once resized", resized)


def _check_size(name: object, size: Size) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise InputError(
            f"{name}: is {size[0]} x {size[1]}; "
            f"an image must have from 1 pixel to {MAX_PIXELS // 10**6} megapixels"
        )


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Pillow's size limit is lower than ours and process-wide, so it is lifted only briefly."""
    with _limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open a file lazily. Whatever goes wrong until it is closed becomes an InputError."""
    try:
        with ExitStack() as stack:
            require_file(path)
            file = stack.enter_context(path.open("rb"))
            start = file.peek(12)
            if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start[:64]:
                import_extra("pillow_heif", "heic", f"{path}: HEIC").register_heif_opener()
            with _without_pillows_limit():
                image = Image.open(file)
            _check_size(path, image.size)
            if image.format == "TIFF":  # it checks the limit again as it decodes
                stack.enter_context(_without_pillows_limit())
            yield image
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path}: is too large for the memory that is free") from None
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image in a format that Pillow reads") from error
    except Exception as error:  # decoders raise many types on damaged files
        raise InputError(f"{path}: cannot read the image ({cause_of(error)})") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, not scale them
        return Image.fromarray(eight_bits(np.asarray(image))).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    if image.has_transparency_data:
        # What lies under a wholly transparent pixel depends on the encoder, and nobody sees it.
        image = image.convert("RGBA")
        hidden = image.getchannel("A").point([255] + [0] * 255)
        image = image.convert("RGB")
        image.paste("white", mask=hidden)
    return image if image.mode == "RGB" else image.convert("RGB")
