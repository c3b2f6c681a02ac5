"""Each data layout, read where it lies."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from recipes.tracking.config import Config
from recipes.tracking.data import frames
from recipes.tracking.data.sources import open_collections, open_data
from tests.tracking.footage import (
    SIZE,
    moving_square,
    remux,
    write_boxes,
    write_clips,
    write_frames,
    write_video,
)
from toolkit import UserError, load_config

FRAMES, BOXES = moving_square(12)


def clips_in(path, split="train"):
    wanted = ["train"] if split == "train" else ["val", "test", "train"]
    _, collection = next(open_collections(path, wanted, Path("cache")))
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


@pytest.mark.parametrize("root", ["all/lasot", "all"])
def test_lasot_with_one_list_keeps_its_splits_apart(root):
    for name in ("cat-1", "cat-2"):
        sequence(f"all/lasot/cat/{name}", frames="img")
    Path("all/lasot/testing_set.txt").write_text("cat-2\n")
    assert [name[-5:] for name in clips_in(root)] == ["cat-1"]
    assert [name[-5:] for name in clips_in(root, "val")] == ["cat-2"]
    shutil.rmtree("all/lasot/cat/cat-1")
    with pytest.raises(UserError, match="holds only held-out splits"):
        open_data(load_config(Config, data=root))


def test_another_split_is_not_trained_on():
    sequence("got/val/one")
    with pytest.raises(UserError, match="got holds only held-out splits"):
        open_data(load_config(Config, data="got"))


def test_a_dangling_link_is_named_and_any_name_is_read(capsys):
    sequence(os.fsdecode(b"data/caf\xe9"))
    Path("data/moved").symlink_to("nowhere")
    (clip,) = clips_in("data").values()
    assert_boxes_hold_the_square(clip)
    assert "lead nowhere: 1 (data/moved)" in capsys.readouterr().err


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


def test_trackingnet_as_downloaded_is_told_to_unzip(capsys):
    write_boxes("net/TRAIN_0/anno/a.txt", BOXES)
    Path("net/TRAIN_0/zips").mkdir()
    advice = "unzip every zips/NAME.zip into frames/NAME/"
    with pytest.raises(UserError, match=advice):
        clips_in("net")
    write_frames("net/TRAIN_1/frames/b", FRAMES)
    write_boxes("net/TRAIN_1/anno/b.txt", BOXES)
    assert list(clips_in("net")) == ["TRAIN_1/b"]
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["coco/train2017", "coco/images/train2017"])
def test_coco(folder):
    write_frames(folder, FRAMES[:3], "{}.jpg", first=0)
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


@pytest.mark.parametrize(("shape", "decoded"), [("[96, 64]", 17), ("[64, 96]", 51), ("", 50)])
def test_frame_shape_spares_decoding_unless_it_is_wrong(shape, decoded, monkeypatch):
    write_frames(".", FRAMES[:1], "{}.jpg")
    rows = [f'{n},0,1.jpg,"{BOXES[0].tolist()}","{shape}"' for n in range(50)]
    Path("t.csv").write_text("\n".join(["track_id,frame_index,img_path,bbox,frame_shape", *rows]))
    reads = []
    monkeypatch.setattr(frames, "read_rgb", lambda path: reads.append(path) or FRAMES[0])
    assert [clip.track.size for clip in clips_in("t.csv").values()] == [SIZE] * 50
    assert len(reads) == decoded


def test_training_counts_frames_as_tracking_does():
    sequence("data/twins", boxes=np.repeat(BOXES, 2, axis=0), pattern="{}.jpg")
    write_frames("data/twins", FRAMES, "{}.png")
    write_video("whole.mp4", FRAMES, keyframe_every=6, sc_threshold="0")
    write_boxes("data/cut/groundtruth.txt", BOXES[2:])
    remux("whole.mp4", "data/cut/video.mkv", skip=2)
    assert [len(clip.source) for clip in clips_in("data").values()] == [6, 12]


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


def test_a_lost_frame_does_not_shift_the_later_boxes():
    sequence("data/clip")
    Path("data/clip/00000004.jpg").unlink()
    with pytest.raises(UserError, match="12 boxes for 11 frames, whose numbers show"):
        clips_in("data")


def test_a_benchmarks_own_splits_are_used_where_they_have_boxes():
    write_clips("got", ["train/a", "val/b", "test/c"])
    data = open_data(load_config(Config, data="got"))
    assert (data.validation[0].track.name, data.test[0].track.name) == ("val/b", "test/c")
    write_boxes("got/test/c/groundtruth.txt", BOXES[:1])
    data = open_data(load_config(Config, data="got"))
    assert (data.test[0].track.name, data.splits.test_name) == ("val/b", None)
    with pytest.raises(UserError, match="no sample is left for training"):
        open_data(load_config(Config, data="got/train", val_data="got/train"))


@pytest.mark.parametrize("pattern", ["clip{}/{}.jpg", "clip{}_{}.jpg"])
def test_tracks_in_one_clip_stay_together_without_a_sequence_id(pattern):
    rows = ["track_id,frame_index,img_path,bbox"]
    for clip in range(2):
        name = Path(pattern.format(clip, "{}"))
        write_frames(name.parent, moving_square(4, clip)[0], name.name, first=0)
        for track, frame in [(0, 0), (0, 1), (1, 2), (1, 3), (2, 1), (2, 2)]:
            rows.append(f"{clip}{track},{frame},{pattern.format(clip, frame)},1 2 30 40")
    Path("t.csv").write_text("\n".join(rows))
    splits = open_data(load_config(Config, data="t.csv")).splits
    parts = [sorted(part.table["name"]) for part in (*splits.training, *splits.validation)]
    assert sorted(parts) == [["00", "01", "02"], ["10", "11", "12"]]
