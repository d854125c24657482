import os
import struct
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from harness.media import write_video
from hmstunet import CrowdCounter
from hmstunet.inference.predict import Predictor
from hmstunet.inference.video import Video
from tests.inference.test_predict import rows
from tests.toys import crowd_frames

av = pytest.importorskip("av")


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


@pytest.mark.parametrize(
    ("entries", "show"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),  # a phone held upright
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda x: x[::-1, ::-1]),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda x: x.transpose(1, 0, 2)),
    ],
)
def test_the_display_matrix_is_honoured(tmp_path, entries, show):
    path = write_video(tmp_path / "a.mp4", crowd_frames(2))
    stored = frames(path)[0].pixels
    a, b, c, d = (entry << 16 for entry in entries)
    content = bytearray(path.read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", a, b, 0, c, d)
    path.write_bytes(content)
    np.testing.assert_array_equal(frames(path)[0].pixels, show(stored))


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


def encode(path, *, count=20, first=0, aspect=None, seconds_of_sound=0):
    with av.open(path, "w") as output:
        video = output.add_stream("libx264", 10)
        video.codec_context.height, video.codec_context.width = 48, 64
        if aspect:
            video.codec_context.sample_aspect_ratio = aspect
        sound = output.add_stream("aac", 8000, layout="mono") if seconds_of_sound else None
        for index, pixels in enumerate(crowd_frames(count), first):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = index
            output.mux(video.encode(frame))
        output.mux(video.encode(None))
        if sound:
            silence = np.zeros((1, 8000 * seconds_of_sound), np.float32)
            samples = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            samples.rate, samples.pts = 8000, 0
            output.mux([*sound.encode(samples), *sound.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("trimmed.mp4", {"count": 30, "first": -12}, 18),  # an edit list hides the first frames
        ("sound.mp4", {"seconds_of_sound": 5}, 20),
        ("sound.mkv", {"seconds_of_sound": 5}, 20),
    ],
)
def test_a_whole_clip_is_not_called_damaged(cli, weights, tmp_path, name, options, count):
    path = encode(tmp_path / name, **options)
    assert len(cli("predict", path, "--weights", weights, "--json").succeeded().lines) == count


def test_wide_pixels_are_made_square(tmp_path):
    assert frames(encode(tmp_path / "a.mp4", aspect=Fraction(2)))[0].pixels.shape == (48, 128, 3)


def test_a_name_that_is_not_utf_8_and_an_odd_size(cli, weights, tmp_path):
    path = write_video(tmp_path / "a.avi", [frame[:47, :63].copy() for frame in crowd_frames(2)])
    path = path.rename(tmp_path / os.fsdecode(b"caf\xe9.avi"))
    cli("predict", path, "--weights", weights, "--heatmap-video", "--out", tmp_path).succeeded()
    [movie] = tmp_path.glob("*.heatmap.mp4")
    with av.open(movie) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == ("h264", "yuv420p", 64, 48)


def test_a_playlist_cannot_name_another_file(cli, weights, tmp_path):
    write_video(tmp_path / "other.avi", crowd_frames(2))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.avi\n")
    assert cli("predict", tmp_path / "a.mp4", "--weights", weights).failed_with("a.mp4")


def test_a_heat_map_video_on_a_full_disk_is_an_error(cli, weights, tmp_path):
    path, out = write_video(tmp_path / "a.mp4", crowd_frames(3)), tmp_path / "out"
    out.mkdir()
    (out / ".a.heatmap.mp4.partial").symlink_to("/dev/full")
    outcome = cli("predict", path, "--weights", weights, "--heatmap-video", "--out", out)
    assert outcome.failed_with("a.heatmap.mp4", "No space") and not (out / "a.heatmap.mp4").exists()
