"""Using a trained tracker: from Python, from the command line, and exported."""

import csv
import tracemalloc
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from recipes.cli import main
from recipes.tracking import Tracker, boxes, crops
from recipes.tracking.config import Config
from recipes.tracking.loading import load_network
from recipes.tracking.networks.siamabc import SiamABC
from tests.downloads import serving
from tests.tracking.footage import moving_square, write_frames, write_video
from toolkit import UserError, load_config
from toolkit.checkpoint import find_model

FRAMES, BOXES = moving_square(20, seed=9)
BOX = ",".join(map(str, BOXES[0]))


def follow(tracker, frames=FRAMES):
    return [tracker.init(frames[0], BOXES[0]), *map(tracker.update, frames[1:])]


def steadyloop(*words):
    main(list(map(str, words)))


def test_it_follows_the_target_and_says_when_it_is_gone(trained):
    tracker = Tracker.load(trained)
    sightings = follow(tracker)
    assert boxes.iou(np.array([item.box for item in sightings]), BOXES).mean() > 0.6
    assert not any(item.lost for item in sightings)
    empty = np.median(FRAMES, axis=0).astype(np.uint8)
    assert tracker.update(np.minimum(empty, 120)).lost
    assert (
        follow(tracker, [Image.fromarray(frame).convert("RGBA") for frame in FRAMES]) == sightings
    )


def test_the_dynamic_template_changes_at_its_interval_and_never_while_lost(trained):
    there_and_back = [*FRAMES, *FRAMES[::-1]]
    fixed = follow(Tracker.load(trained, dynamic_update=False), there_and_back)
    updated = follow(Tracker.load(trained, update_every=35), there_and_back)
    assert updated[:36] == fixed[:36]
    assert updated[36].confidence != fixed[36].confidence
    never_sure = follow(Tracker.load(trained, update_every=1, lost_below=1), there_and_back)
    assert [item.box for item in never_sure] == [item.box for item in fixed]


@pytest.mark.parametrize("change", [{"adaptation": 0}, {"smooth": False}, {"whole_pixels": True}])
def test_each_setting_changes_the_boxes_and_still_follows(trained, change):
    sightings = follow(Tracker.load(trained, **change))
    assert sightings != follow(Tracker.load(trained))
    assert boxes.iou(np.array(sightings[-1].box), BOXES[-1]) > 0.3


def test_memory_does_not_grow_with_the_video(trained):
    tracker = Tracker.load(trained, update_every=10**6)
    follow(tracker)
    tracemalloc.start()
    for frame in [*FRAMES[::-1], *FRAMES] * 2:
        tracker.update(frame.copy())
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 5 * FRAMES[0].nbytes


@pytest.mark.parametrize("source", ["clip.mp4", "frames"])
def test_track_writes_boxes_confidences_and_a_video_for_browsers(trained, source):
    write_video("clip.mp4", FRAMES)
    write_frames("frames", FRAMES[:, :63, :95], "{}.png")
    steadyloop("track", trained, source, "--box", BOX, "-o", "out")
    assert boxes.iou(np.loadtxt("out/boxes.txt", delimiter=","), BOXES).mean() > 0.6
    rows = list(csv.DictReader(Path("out/confidences.csv").read_text().splitlines()))
    assert [row["lost"] for row in rows] == ["0"] * 20
    with av.open("out/tracked.mp4") as container:
        stream, shown = container.streams.video[0], list(container.decode(video=0))
        assert (stream.codec.name, stream.pix_fmt, len(shown)) == ("h264", "yuv420p", 20)
    red, green, _ = shown[-1].to_ndarray(format="rgb24").astype(int).T
    assert (green - red > 70).sum() > 20


@pytest.mark.parametrize(
    ("video", "flags", "message"),
    [
        ("clip.mp4", ["--box", "1,2,3"], "--box must be four numbers"),
        ("clip.mp4", ["--box", "500,2,30,30"], "pixels of the 96×64 frame"),
        ("clip.mp4", ["--tracker.adaptation", "2"], "tracker.adaptation must be between 0 and 1"),
        ("missing.mp4", [], "missing.mp4 does not exist"),
        ("boxes.txt", [], "boxes.txt cannot be read as a video"),
        ("clip.mp4", ["-o", "."], "boxes.txt exists; add --overwrite"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(trained, capsys, video, flags, message):
    write_video("clip.mp4", FRAMES[:2])
    Path("boxes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        steadyloop("track", trained, video, "--box", BOX, "-o", "out", *flags)
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
    assert Path("boxes.txt").read_text() == "mine"


def test_an_exported_folder_tracks_as_the_run_does(trained):
    steadyloop("export", trained, "-o", "model")
    assert follow(Tracker.load("model")) == follow(Tracker.load(trained))


@pytest.mark.slow
def test_onnx_scores_the_target_highest(trained):
    steadyloop("export", trained, "-o", "model.onnx")
    template = crops.crop(FRAMES[0], boxes.with_context(BOXES[0], 0.5), (32, 32))[None]
    region = boxes.with_context(BOXES[0], 1.5)
    search = crops.crop(FRAMES[5], region, (64, 64))[None]
    inputs = {"template": template, "dynamic_template": template, "search": search}
    (scores,) = onnxruntime.InferenceSession("model.onnx").run(["scores"], inputs)
    row, column = np.unravel_index(scores.argmax(), (8, 8))
    centre = boxes.centre(boxes.to_crop(BOXES[5], region, 64))
    assert [8 * column, 8 * row] == pytest.approx(centre, abs=8)


def test_overwrite_replaces_earlier_results_and_nothing_else(trained):
    write_video("out/clip.mp4", FRAMES[:3])
    Path("out/boxes.txt").write_text("earlier")
    steadyloop("track", trained, "out/clip.mp4", "--box", BOX, "-o", "out", "--overwrite")
    assert np.loadtxt("out/boxes.txt", delimiter=",").shape == (3, 4)
    assert Path("out/clip.mp4").exists()
    video = Path("out/tracked.mp4").read_bytes()
    with pytest.raises(SystemExit, match="2"):
        steadyloop("track", trained, "out/tracked.mp4", "--box", BOX, "-o", "out", "--overwrite")
    assert Path("out/tracked.mp4").read_bytes() == video


def published_weights(**model):
    config = load_config(Config, "s_tiny", model={"projector_width": 0, **model})
    return {f"module.{key}": item for key, item in SiamABC(config.model).state_dict().items()}


@pytest.mark.parametrize("has_filtration", [True, False])
def test_the_originals_checkpoints_load_in_both_layouts(has_filtration, capsys):
    weights = published_weights(head_filtration=has_filtration)
    torch.save(weights, "bare.pt")
    state = weights | {"module.classifier.0.weight": torch.zeros(2, 2)}
    torch.save({"epoch": 19, "state_dict": state, "optimizer": {}}, "training.pt")
    for name in ("bare.pt", "training.pt"):
        loaded = load_network(Path(name))[0].state_dict()
        torch.testing.assert_close({f"module.{key}": item for key, item in loaded.items()}, weights)
    assert ("no filtration" in capsys.readouterr().out) != has_filtration
    steadyloop("export", "bare.pt", "-o", "model")
    assert follow(Tracker.load("model"), FRAMES[:2]) == follow(Tracker.load("bare.pt"), FRAMES[:2])


def test_siamabc_by_name_is_its_file():
    torch.save(weights := published_weights(head_filtration=False), "bare.pt")
    with serving("siamabc-tiny", Path("bare.pt").read_bytes()):
        network, _ = load_network(find_model("siamabc-tiny"))
        assert load_config(Config, init="siamabc-tiny").model.head_filtration is False
    torch.testing.assert_close(list(network.state_dict().values()), list(weights.values()))


def test_a_checkpoint_that_lacks_a_weight_is_refused():
    weights = published_weights()
    del weights["module.neck.downsample.0.weight"]
    torch.save(weights, "partial.pt")
    with pytest.raises(UserError, match=r"it lacks neck\.downsample\.0\.weight"):
        Tracker.load("partial.pt")
