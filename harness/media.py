"""Real photos where they are at hand, and made-up videos."""

import os
from pathlib import Path

import pytest


def real_data(name):
    folder = Path(os.environ.get("HMSTUNET_DATA", "")) / name
    if "HMSTUNET_DATA" not in os.environ or not folder.exists():
        pytest.skip(f"needs {name} under HMSTUNET_DATA")
    return folder


def write_video(path, frames):
    """An MPEG-4 file of RGB frames, at 10 a second."""
    import cv2

    size = frames[0].shape[1::-1]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, size)
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    return path
