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
    import av

    with av.open(path, "w") as output:
        stream = output.add_stream("mpeg4", 10, bit_rate=4_000_000)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            output.mux(stream.encode(frame))
    return path
