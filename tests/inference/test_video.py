import struct
import tracemalloc

import numpy as np
import pytest

from harness.media import write_video
from hmstunet import CrowdCounter
from hmstunet.inference.predict import Predictor
from hmstunet.inference.video import Video
from tests.inference.test_predict import rows
from tests.toys import crowd_frames

pytest.importorskip("cv2")


def frames(path, every=0.0):
    with Video(path) as video:
        return list(video.frames(every))


def test_frames_are_sampled_by_time_and_are_rgb(tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.full((48, 64, 3), (200, 90, 20), np.uint8)] * 25)
    assert len(frames(path)) == 25
    sampled = frames(path, every=0.65)
    assert [(frame.number, frame.time) for frame in sampled] == [
        (0, 0),
        (7, 0.7),
        (13, 1.3),
        (20, 2),
    ]
    np.testing.assert_allclose(sampled[0].pixels[9, 9], (200, 90, 20), atol=8)


def test_a_phones_rotation_is_honoured(tmp_path):
    path = write_video(tmp_path / "a.mp4", crowd_frames(2))
    stored = frames(path)[0].pixels
    # A phone held upright writes a quarter turn clockwise into the track header's matrix.
    content = bytearray(path.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(content)
    np.testing.assert_array_equal(frames(path)[0].pixels, np.rot90(stored, -1))


def test_a_video_gives_a_table_a_plot_and_a_heat_map(cli, weights, tmp_path):
    path, out = write_video(tmp_path / "a $x^$.mp4", crowd_frames(12)), tmp_path / "out"
    flags = ["--every", "0.5", "--heatmap-video", "--out", out, "--json"]
    lines = cli("predict", path, "--weights", weights, *flags).succeeded().lines
    counter = CrowdCounter.load(weights)
    assert [line["count"] for line in lines] == [counter(f.pixels).count for f in frames(path, 0.5)]
    table = rows(out / "a $x^$.counts.csv")
    assert [(row["frame"], float(row["time"])) for row in table] == [
        ("0", 0),
        ("5", 0.5),
        ("10", 1),
    ]
    assert (out / "a $x^$.counts.png").exists()
    assert [f.pixels.shape for f in frames(out / "a $x^$.heatmap.mp4")] == [(48, 64, 3)] * 3


def test_an_interrupted_run_keeps_its_rows(weights, tmp_path):
    def interrupt(result):
        assert len(rows(tmp_path / "a.counts.csv")) == result["frame"] + 1  # already on the disk
        if result["frame"] == 2:
            raise KeyboardInterrupt

    predictor = Predictor(CrowdCounter.load(weights), interrupt, out=tmp_path, heatmap_video=True)
    with pytest.raises(KeyboardInterrupt):
        predictor.run([write_video(tmp_path / "a.mp4", crowd_frames(9))])
    assert len(rows(tmp_path / "a.counts.csv")) == len(frames(tmp_path / "a.heatmap.mp4")) == 3


def test_frames_are_not_kept(weights, tmp_path):
    held = []
    predictor = Predictor(
        CrowdCounter.load(weights), lambda _: held.append(tracemalloc.get_traced_memory()[0])
    )
    path = write_video(tmp_path / "a.mp4", crowd_frames(50))
    tracemalloc.start()
    try:
        predictor.run([path])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[9] < 10 * 48 * 64 * 3


def test_a_damaged_video_is_named(cli, weights, tmp_path):
    (tmp_path / "text.mp4").write_text("no video")
    assert cli("predict", tmp_path / "text.mp4", "--weights", weights).failed_with("text.mp4")
    path = write_video(tmp_path / "cut.avi", crowd_frames(40))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    outcome = cli("predict", path, "--weights", weights, "--every", "1")
    assert outcome.failed_with("cut.avi", "of 40 frames") and outcome.out
