"""Videos as cameras and editors write them."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recipes.tracking import open_video
from recipes.tracking.data.video import Video
from tests.tracking.footage import damage_frame, moving_square, remux, write_frames, write_video
from toolkit import SkipSample, UserError
from toolkit.data import read_rgb

FRAMES, _ = moving_square(20)
OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}


def number_of(frame):
    return np.abs(FRAMES - frame.astype(int)).mean((1, 2, 3)).argmin()


def assert_shows(path, numbers):
    """In order, by number and from the training cache, cold and warm."""
    video = open_video(path)
    assert len(video) == len(numbers)
    assert list(map(number_of, video)) == list(numbers)
    assert [number_of(video[index]) for index in range(len(video))] == list(numbers)
    for index in np.random.default_rng(0).permutation(len(video)):
        cached = read_rgb(video.file_of(index, Path("warm")))
        assert number_of(cached) == numbers[index]
        assert np.array_equal(cached, read_rgb(video.file_of(index, Path(f"cold{index}"))))


@pytest.mark.parametrize("options", [{}, OPEN_GOP], ids=["closed", "open"])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv"])
def test_every_way_of_reading_gives_the_same_frames(suffix, options, capsys):
    write_video(f"clip.{suffix}", FRAMES, keyframe_every=6, **options)
    assert_shows(f"clip.{suffix}", range(20))
    assert not capsys.readouterr().err


def test_hevc_with_an_open_gop():
    options = {"x265-params": "keyint=6:b-adapt=0:scenecut=0:log-level=none:pools=none"}
    write_video("clip.mp4", FRAMES, codec="libx265", **options)
    assert_shows("clip.mp4", range(20))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_clip_cut_between_keyframes_starts_where_a_player_does(suffix):
    write_video("whole.mp4", FRAMES, keyframe_every=6, sc_threshold="0")
    remux("whole.mp4", f"cut.{suffix}", skip=2)
    assert_shows(f"cut.{suffix}", range(6, 20))


def test_frames_stamped_in_decoding_order_are_still_in_order():
    write_video("whole.mp4", FRAMES, keyframe_every=6)
    remux("whole.mp4", "copied.mp4", stamp=lambda packet: packet.dts + 1024)
    assert_shows("copied.mp4", range(20))


def test_a_late_frame_is_reached_from_its_keyframe():
    write_video("clip.mp4", moving_square(60)[0], keyframe_every=4)
    Video(Path("clip.mp4")).file_of(54, Path("cache"))
    decoded = {int(path.stem) for path in Path("cache").rglob("*.jpg")}
    assert 54 in decoded <= {51, 52, 53, 54}


@pytest.mark.parametrize("suffix", ["mp4", "avi"])
def test_a_damaged_frame_keeps_its_number_and_is_not_trained_on(suffix, capsys):
    write_video(f"clip.{suffix}", FRAMES, keyframe_every=4, bf="0", sc_threshold="0")
    damage_frame(f"clip.{suffix}", 7)
    video = open_video(f"clip.{suffix}")
    assert list(map(number_of, video)) == [*range(7), 6, *range(8, 20)]
    assert "frame 8 cannot be read" in capsys.readouterr().err
    assert [number_of(video[7]), number_of(read_rgb(video.file_of(8, Path("cache"))))] == [6, 8]
    with pytest.raises(SkipSample, match="no readable frame 8"):
        video.file_of(7, Path("cache"))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_video_that_ends_early_says_so(suffix, capsys):
    path = Path(f"clip.{suffix}")
    write_video(path, FRAMES, bf="0")
    with av.open(path) as container:
        end = [packet.pos for packet in container.demux()][12]
    path.write_bytes(path.read_bytes()[:end])
    assert list(map(number_of, open_video(path))) == list(range(12))
    assert f"{path} ends early, after 12 frames" in capsys.readouterr().err


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_turned_and_mirrored_as_a_player_shows_them(turns, mirrored):
    def describe(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    write_video("phone.mp4", FRAMES[:2], describe=describe)
    video, shown = open_video("phone.mp4"), np.rot90(FRAMES[0], turns)
    assert np.abs((shown[:, ::-1] if mirrored else shown) - video[0].astype(int)).mean() < 5
    assert video.pixel_aspect == Fraction(4, 3) ** (-1) ** turns


@pytest.mark.parametrize("colour_matrix", [3, 8, 10, 14])
def test_odd_metadata_does_not_matter(colour_matrix):
    def describe(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "cafe"
        stream.set_display_matrix([0] * 9)
        stream.codec_context.colorspace = colour_matrix

    write_video("clip.mp4", FRAMES[:3], describe=describe)
    Path("clip.mp4").write_bytes(Path("clip.mp4").read_bytes().replace(b"cafe", b"caf\xe9"))
    assert list(map(number_of, open_video("clip.mp4"))) == [0, 1, 2]


def test_a_playlist_in_disguise_is_not_followed():
    write_video("other.mp4", FRAMES[:2])
    Path("clip.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UserError, match=r"clip\.mp4 cannot be read as a video"):
        open_video("clip.mp4")


def test_frames_in_two_formats_count_once(capsys):
    write_frames("frames", FRAMES[:4], "{}.jpg")
    write_frames("frames", FRAMES[:5], "{}.PNG")
    assert list(map(number_of, open_video("frames"))) == list(range(5))
    assert "leaving out 4 files, such as 1.jpg" in capsys.readouterr().err


def test_a_damaged_or_dangling_image_keeps_its_number(capsys):
    write_frames("frames", FRAMES[:5], "{}.png")
    Path("frames/2.png").write_text("lost in a copy")
    Path("frames/6.png").symlink_to("nowhere")
    assert list(map(number_of, open_video("frames"))) == [0, 0, 2, 3, 4, 4]
    assert "frame 2, 6 cannot be read" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32))
def test_any_damage_gives_frames_or_a_user_error(suffix, seed):
    whole, path, rng = Path(f"whole.{suffix}"), Path(f"clip.{suffix}"), np.random.default_rng(seed)
    if not whole.exists():
        write_video(whole, FRAMES[:8])
    content = np.frombuffer(whole.read_bytes(), np.uint8).copy()
    content[rng.integers(len(content), size=20)] = rng.integers(256, size=20)
    path.write_bytes(content[: rng.choice([len(content), rng.integers(len(content))])].tobytes())
    try:
        video = open_video(path)
        assert {frame.shape[2] for frame in (*video, video[-1])} == {3}
    except UserError as error:
        assert path.name in str(error)
