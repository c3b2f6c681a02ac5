"""Reading videos in order and by frame number."""

from pathlib import Path

import numpy as np
import pytest

from recipes.tracking.data.frames import Video
from tests.tracking.footage import moving_square, write_video
from toolkit import SkipSample
from toolkit.data.images import read_rgb


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi", "clip.ts"])
def test_a_frame_by_number_is_the_right_one_whatever_the_cache_holds(name):
    frames, _ = moving_square(20)
    write_video(name, frames)
    video = Video(Path(name))
    assert len(video) == 20
    for number in (13, 2, 19, 0, 12):
        frame = read_rgb(video.file_of(number, Path("warm")))
        assert np.abs(frames - frame.astype(int)).mean((1, 2, 3)).argmin() == number
        assert np.array_equal(frame, read_rgb(video.file_of(number, Path(f"cold{number}"))))


def test_a_late_frame_is_reached_from_its_keyframe():
    write_video("clip.mp4", moving_square(60)[0], keyframe_every=4)
    Video(Path("clip.mp4")).file_of(54, Path("cache"))
    decoded = {int(path.stem) for path in Path("cache").rglob("*.jpg")}
    assert 54 in decoded <= {51, 52, 53, 54}


def test_a_phones_video_comes_upright():
    frames, _ = moving_square(2)
    write_video("phone.mp4", frames, rotation=-90)
    first = next(iter(Video(Path("phone.mp4"))))
    assert np.abs(np.rot90(frames[0], -1) - first.astype(int)).mean() < 5


def test_a_playlist_in_disguise_is_not_followed():
    write_video("other.mp4", moving_square(2)[0])
    Path("clip.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(SkipSample, match=r"clip\.mp4 cannot be read as a video"):
        len(Video(Path("clip.mp4")))
