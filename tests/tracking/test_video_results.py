"""`steadyloop track` and `track_video`: several targets, a late start, and bad luck."""

import resource
import signal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from recipes.cli import main
from recipes.tracking import Tracker, boxes, open_video, track_video
from tests.tracking.footage import damage_frame, moving_square, write_frames, write_video
from toolkit import UserError

FRAMES, BOXES = moving_square(12, seed=9)
# The same clip twice, one above the other, the lower one backwards.
PAIR = np.concatenate([FRAMES, FRAMES[::-1]], axis=1)
PAIR_BOXES = np.stack([BOXES, BOXES[::-1] + np.array([0, 64, 0, 0])], axis=1)


def track(model, video, first_boxes, *flags):
    words = [word for box in first_boxes for word in ("--box", ",".join(map(str, box)))]
    main(["track", str(model), video, *words, "-o", "out", *flags])


def table(name, **options):
    return np.loadtxt(Path("out", name), delimiter=",", **options)


def test_targets_share_one_batch_and_move_as_each_would_alone(trained):
    tracker, batches = Tracker.load(trained, update_every=3), []
    hook = tracker._network.connect_model.register_forward_hook(
        lambda module, inputs, outputs: batches.append(len(outputs[0]))
    )
    tracker.init_all(PAIR[0], PAIR_BOXES[0])
    together = np.array([[item.box for item in tracker.update_all(frame)] for frame in PAIR[1:]])
    hook.remove()
    assert batches == [2] * 11
    with pytest.raises(RuntimeError, match="update_all"):
        tracker.update(PAIR[0])
    for target in range(2):
        tracker.init(PAIR[0], PAIR_BOXES[0, target])
        alone = [tracker.update(frame).box for frame in PAIR[1:]]
        assert together[:, target] == pytest.approx(np.array(alone), abs=0.1)


def test_several_targets_from_a_later_frame(trained):
    write_video("clip.mp4", PAIR)
    track(trained, "clip.mp4", PAIR_BOXES[5], "--start", "6")
    mot = table("mot.txt").reshape(7, 2, 10)
    assert mot[..., :2].tolist() == [[[frame, 1], [frame, 2]] for frame in range(6, 13)]
    assert boxes.iou(mot[..., 2:6], PAIR_BOXES[5:]).mean(axis=0).min() > 0.6
    assert (mot[..., 7:] == -1).all()
    for target in range(2):
        lines = table(f"boxes-{target + 1}.txt")
        assert np.isnan(lines[:5]).all()
        assert mot[:, target, 2:6] - lines[5:] == pytest.approx(np.tile([1, 1, 0, 0], (7, 1)))
        rows = table(f"confidences-{target + 1}.csv", skiprows=1)
        assert rows[:, :2].tolist() == mot[:, target, [0, 6]].tolist()
    assert len(open_video("out/tracked.mp4")) == 7


def test_overwrite_leaves_nothing_of_the_earlier_result(trained):
    write_frames("frames", PAIR[:2])
    track(trained, "frames", PAIR_BOXES[0])
    Path("out/confidences-old.csv").write_text("mine")
    track(trained, "frames", PAIR_BOXES[0, :1], "--overwrite")
    names = {"boxes.txt", "confidences.csv", "mot.txt", "tracked.mp4", "confidences-old.csv"}
    assert {path.name for path in Path("out").iterdir()} == names


def test_results_never_pass_for_the_video(trained):
    write_frames("stills/img", FRAMES[:3])
    tracker = Tracker.load(trained)
    with pytest.raises(UserError, match="stills is the input"):
        track_video(tracker, "stills", BOXES[:1], "stills")
    track_video(tracker, "stills/img", BOXES[:1], "stills")
    assert open_video("stills").path == Path("stills/img")


def test_the_box_holds_when_the_frames_change_size(trained):
    doubled = FRAMES[6:].repeat(2, 1).repeat(2, 2)
    tracker = Tracker.load(trained)
    tracker.init(FRAMES[0], BOXES[0])
    found = np.array([tracker.update(frame).box for frame in (*FRAMES[1:6], *doubled)])
    assert boxes.iou(found[5:], 2 * BOXES[6:]).mean() > 0.6

    write_video("small.ts", FRAMES[:6])
    write_video("large.ts", doubled)
    Path("joined.ts").write_bytes(Path("small.ts").read_bytes() + Path("large.ts").read_bytes())
    track(trained, "joined.ts", BOXES[:1])
    assert boxes.iou(table("boxes.txt"), BOXES)[6:].mean() > 0.6


def test_a_box_may_start_left_of_the_frame(trained):
    write_frames("frames", FRAMES[:2])
    track(trained, "frames", [(-4, 12, 16, 14)])
    assert table("boxes.txt")[0].tolist() == [-4, 12, 16, 14]


def test_a_damaged_wide_screen_video_keeps_its_frame_numbers_and_shape(trained):
    def describe(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    write_video("clip.mp4", FRAMES, describe=describe, bf="0", sc_threshold="0")
    damage_frame("clip.mp4", 3)
    track(trained, "clip.mp4", BOXES[:1])
    assert boxes.iou(table("boxes.txt"), BOXES)[4:].mean() > 0.6
    assert open_video("out/tracked.mp4").pixel_aspect == Fraction(4, 3)


def test_progress_is_reported_and_can_cancel(trained):
    write_video("clip.mp4", FRAMES)
    seen = []

    def on_frame(number, sightings):
        seen.append((number, len(sightings)))
        if number == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        track_video(
            Tracker.load(trained), "clip.mp4", BOXES[2:3], "out", start=3, on_frame=on_frame
        )
    assert seen == [(3, 1), (4, 1)]
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("room", [0.01, 0.5, 0.99])
def test_a_full_disk_leaves_the_earlier_results(trained, room):
    write_video("clip.mp4", FRAMES)
    tracker = Tracker.load(trained)
    earlier = {
        path: path.read_bytes() for path in track_video(tracker, "clip.mp4", BOXES[:1], "out")
    }
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    size = int(room * Path("out/tracked.mp4").stat().st_size)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(UserError, match="cannot write to out: File too large"):
            track_video(tracker, "clip.mp4", BOXES[:1], "out", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == earlier


@pytest.mark.parametrize(
    ("video", "flags", "message"),
    [
        ("clip/video.mp4", ["--start", "0"], "--start must be from 1 to 3, not 0"),
        ("clip/video.mp4", ["--start", "4"], "--start must be from 1 to 3, not 4"),
        ("clip/video.mp4", ["--box", "900,0,9,9"], "the box 900,0,9,9 must cover"),
        ("dangling", [], "dangling is a link"),
        ("clip/video.mp4", ["-o", "dangling/new"], "dangling is a link"),
        ("clip/video.mp4", ["-o", "clip/video.mp4/new"], "clip/video.mp4 is a file"),
        ("clip", ["-o", "clip"], "clip is the input"),
        ("stills", ["-o", "stills/img"], "stills/img is the input"),
        ("clip/video.mp4", ["-o", "linked", "--overwrite"], "linked/tracked.mp4 is the input"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(trained, capsys, video, flags, message):
    write_video("clip/video.mp4", FRAMES[:3])
    write_frames("stills/img", FRAMES[:3])
    Path("dangling").symlink_to("nowhere")
    Path("linked").mkdir()
    Path("linked/tracked.mp4").symlink_to("../clip/video.mp4")
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit, match="2"):
        track(trained, video, BOXES[:1], *flags)
    assert message in capsys.readouterr().err
    assert set(Path().rglob("*")) == before
