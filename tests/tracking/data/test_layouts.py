"""Each data layout, read where it lies."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from recipes.tracking.config import Config
from recipes.tracking.data.sources import open_collection, open_data
from tests.tracking.footage import SIZE, moving_square, write_boxes, write_clips, write_frames
from toolkit import UserError, load_config

FRAMES, BOXES = moving_square(12)


def clips_in(path, split="train"):
    collection = open_collection(path, split, Path("cache"))
    clips = [collection.clip(index, None) for index in range(len(collection))]
    return {clip.track.name: clip for clip in clips}


def assert_boxes_hold_the_square(clip):
    assert clip.track.size == SIZE
    assert len(clip.track.usable)
    for number in clip.track.usable:
        assert clip.crop(number, clip.track.boxes[number], (8, 8))[..., 0].mean() > 230


def sequence(folder, frames="", truth="groundtruth.txt", boxes=BOXES, **naming):
    write_frames(Path(folder, frames), FRAMES, **naming)
    write_boxes(Path(folder, truth), boxes)


def test_folders_of_videos_and_frames():
    write_clips("data", ["video"])
    sequence("data/more/stills", truth="GroundTruth.TXT", pattern="Frame {}.PNG")
    clips = clips_in("data")
    assert list(clips) == ["more/stills", "video"]
    for clip in clips.values():
        assert_boxes_hold_the_square(clip)
    assert list(clips_in("data/video")) == ["video"]


def test_a_clip_or_a_class_called_train_is_not_a_split():
    assert list(clips_in(write_clips("clips", ["car", "train"]))) == ["car", "train"]
    names = ["bus/bus-1", "cat/cat-1", "train/train-1"]
    assert list(clips_in(write_clips("classes", names))) == names


def test_got10k():
    for name in ("train/one", "train/unlisted", "val/two"):
        sequence(f"got/{name}")
    sequence("got/test/three", boxes=BOXES[:1])
    Path("got/train/list.txt").write_text("one\n")
    Path("got/train/one/absence.label").write_text("0\n" * 11 + "1\n")
    Path("got/train/one/cover.label").write_text("8\n0\n" + "8\n" * 10)
    (clip,) = clips_in("got").values()
    assert clip.track.usable.tolist() == [0, *range(2, 11)]
    assert list(clips_in("got", "val")) == ["val/two"]
    assert len(list(clips_in("got/test", "val")["three"].frames())) == 12


def test_lasot():
    for name in ("cat-1", "cat-2"):
        sequence(f"lasot/cat/{name}", frames="img")
    Path("lasot/training_set.txt").write_text("cat-1\n")
    Path("lasot/testing_set.txt").write_text("cat-2\n")
    Path("lasot/cat/cat-1/full_occlusion.txt").write_text("0,1" + ",0" * 10)
    Path("lasot/cat/cat-1/out_of_view.txt").write_text("0,0,1" + ",0" * 9)
    (clip,) = clips_in("lasot").values()
    assert np.flatnonzero(clip.track.absent).tolist() == [1, 2]
    assert_boxes_hold_the_square(clip)
    assert list(clips_in("lasot", "val")) == ["cat/cat-2"]


def test_otb():
    for name in ("Jogging", "Human4"):
        sequence(f"otb/{name}", frames="img", truth="groundtruth_rect.2.txt")
    write_boxes("otb/Jogging/groundtruth_rect.1.txt", BOXES)
    write_boxes("otb/Human4/groundtruth_rect.1.txt", [])
    write_frames("otb/David/img", [FRAMES[5]] * 299 + [FRAMES[0]] * 471, "{:04d}.jpg")
    write_boxes("otb/David/groundtruth_rect.txt", [BOXES[0]] * 471)
    clips = clips_in("otb")
    assert list(clips) == ["David", "Human4.2", "Jogging.1", "Jogging.2"]
    assert_boxes_hold_the_square(clips["David"])


def test_trackingnet():
    for chunk in ("TRAIN_0", "TRAIN_11", "TEST"):
        write_frames(f"net/{chunk}/frames/-a_0", FRAMES, "{}.jpg", first=0)
        write_boxes(f"net/{chunk}/anno/-a_0.txt", BOXES[:1] if chunk == "TEST" else BOXES)
    clips = clips_in("net")
    assert list(clips) == ["TRAIN_0/-a_0", "TRAIN_11/-a_0"]
    assert_boxes_hold_the_square(clips["TRAIN_0/-a_0"])
    assert list(clips_in("net", "val")) == ["TEST/-a_0"]


def test_coco():
    write_frames("coco/train2017", FRAMES[:3], "{}.jpg", first=0)
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 96, "height": 64} for n in range(3)]
    objects = [{"image_id": n, "bbox": BOXES[n].tolist(), "iscrowd": n == 1} for n in range(3)]
    path = Path("coco/annotations/instances_train2017.json")
    path.parent.mkdir()
    path.write_text(json.dumps({"images": images, "annotations": objects}))
    assert list(clips_in("coco")) == list(clips_in(str(path))) == ["0.jpg#0", "2.jpg#1"]
    panned = open_data(load_config(Config, data="coco")).validation[0]
    assert panned.track.boxes.std(axis=0).all()
    assert_boxes_hold_the_square(panned)


def original_csv(cell=str):
    write_frames("set/frames", FRAMES, "{}.jpg", first=0)
    lines = [",sequence_id,track_id,frame_index,img_path,bbox,frame_shape,dataset,presence"]
    lines += [
        f'{n},s,7,{n},frames/{n}.jpg,"{cell(BOXES[n].tolist())}","[96, 64]",mine,{int(n != 4)}'
        for n in reversed(range(12))
    ]
    Path("set/train.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return "set/train.csv"


def test_the_originals_csv():
    (clip,) = clips_in(original_csv()).values()
    assert clip.track.boxes.tolist() == BOXES.tolist()
    assert np.flatnonzero(clip.track.absent).tolist() == [4]
    assert_boxes_hold_the_square(clip)


def test_csv_cells_are_not_run():
    with pytest.raises(UserError, match=r"train\.csv, line 2: expected"):
        clips_in(original_csv(lambda box: "open('ran', 'w')"))
    assert not Path("ran").exists()


def test_bad_boxes_and_lengths_are_reported_by_name(capsys):
    faulty = np.vstack([BOXES[:7], [[0, 0, 0, 0], [np.nan] * 4, [200, 10, 20, 20]]])
    sequence("data/short", boxes=faulty)
    sequence("data/long", boxes=np.vstack([BOXES, BOXES]))
    clips, warnings = clips_in("data"), capsys.readouterr().err
    assert [len(clip.track.usable) for clip in clips.values()] == [12, 7]
    assert "data/short/groundtruth.txt has 10 boxes for 12 frames" in warnings
    assert "data/long/groundtruth.txt has 24 boxes for 12 frames" in warnings
    assert "3 boxes that are empty, NaN or outside the frame (3 in short)" in warnings


def test_misnamed_annotations_do_not_turn_frames_into_photos():
    sequence("data/one", truth="gt.txt")
    with pytest.raises(UserError, match=r"holds one/gt\.txt, but no folder with a groundtruth"):
        clips_in("data")


def test_the_split_is_disjoint_and_the_data_may_move_but_not_change():
    def opened(path, seed=0):
        return open_data(load_config(Config, data=path, seed=seed))

    first = opened(write_clips("here"))
    ((training, _),) = first.training
    assert sorted([*training.table["name"], first.validation[0].track.name]) == ["a", "b", "c"]
    shutil.copytree("here", "there")
    assert opened("there", seed=1).fingerprints == first.fingerprints
    write_boxes("there/b/groundtruth.txt", BOXES)
    assert opened("there").fingerprints != first.fingerprints
