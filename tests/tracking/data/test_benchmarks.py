"""The benchmarks of the paper, as they are downloaded, beside the got10k package's readers."""

from pathlib import Path

import numpy as np
import pytest
from got10k.datasets import DTB70, NfS, TColor128

from recipes.tracking.data.layouts import find_sequences
from tests.tracking.footage import moving_square, write_boxes, write_frames
from toolkit import UserError

FRAMES, BOXES = moving_square(12)


def read(root):
    (part,) = find_sequences(Path(root)).values()
    return [annotated for sequence in part for annotated in sequence]


def assert_read_as(reference):
    for (track, frames), (files, boxes) in zip(read("root"), reference, strict=True):
        assert [str(frames.path / name) for name in frames.names[: len(track.boxes)]] == files
        np.testing.assert_array_equal(track.boxes, boxes)


def test_dtb70():
    write_frames("root/Animal1/img", FRAMES, "{:05d}.jpg")
    write_boxes("root/Animal1/groundtruth_rect.txt", BOXES)
    assert_read_as(DTB70("root"))


def test_tcolor128():
    for name, first, last in (("Ball_ce1", 1, 12), ("David", 4, 10)):
        write_frames(f"root/{name}/img", FRAMES, "{:04d}.jpg")
        write_boxes(f"root/{name}/{name}_gt.txt", BOXES[first - 1 : last])
        Path(f"root/{name}/{name}_frames.txt").write_text(f"{first},{last}")
    assert_read_as(TColor128("root", download=False))
    Path("root/David/img/0006.jpg").unlink()
    with pytest.raises(UserError, match="frame 6 is missing"):
        read("root")


def test_nfs():
    for name, rate, lines in (("a", 30, 96), ("a", 240, 12), ("b", 30, 12), ("c", 30, 97)):
        write_frames(f"root/{name}/{rate}/{name}", FRAMES, "{:05d}.jpg")
        rows = (f'0 {n} 5 {n + 20} 30 {n + 1} 0 0 1 "{name}"\n' for n in range(lines))
        Path(f"root/{name}/{rate}/{name}.txt").write_text("".join(rows))
    assert_read_as(NfS("root", fps=30))


def test_avist():
    write_frames("root/sequences/fog", FRAMES, "img_{:05d}.jpg")
    for kind, frame in (("full_occlusion", 3), ("out_of_view", 7)):
        Path("root", kind).mkdir()
        flags = ",".join(str(int(number == frame)) for number in range(12))
        Path(f"root/{kind}/fog_{kind}.txt").write_text(flags)
    Path("root/anno").mkdir()
    np.savetxt("root/anno/fog.txt", BOXES, "%d")
    ((track, frames),) = read("root")
    assert (track.name, len(frames), np.flatnonzero(track.absent).tolist()) == ("fog", 12, [3, 7])
    np.testing.assert_array_equal(track.boxes, BOXES)
