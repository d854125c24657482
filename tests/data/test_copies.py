import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

from harness.media import real_data
from hmstunet.data.copies import find_copies, thumbnail
from hmstunet.data.images import open_image
from tests.toys import crowd_photo


def is_copy(first, second):
    return bool(list(find_copies(thumbnail(first)[None], thumbnail(second)[None])))


def test_a_copy_at_another_size_quality_and_brightness():
    photo, saved = crowd_photo((640, 480)), io.BytesIO()
    ImageEnhance.Brightness(photo.resize((480, 360))).enhance(0.9).save(saved, "JPEG", quality=60)
    assert is_copy(photo, Image.open(saved))


def test_two_frames_of_a_fixed_camera_are_no_copies():
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((640, 480))
    frames = [scene.copy(), scene.copy()]
    for frame, x in zip(frames, (100, 400), strict=True):
        ImageDraw.Draw(frame).ellipse((x, 200, x + 16, 240), fill="black")
    assert not is_copy(*frames)


def test_two_moments_of_a_real_camera():
    folder = real_data("Beijing-BRT")
    names = ("1-20170419094011", "1-20170419103726")
    assert not is_copy(*(open_image(next(folder.rglob(f"{name}.jpg"))) for name in names))
