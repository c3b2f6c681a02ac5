"""Ground-truth files as people save them."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes.tracking.data.annotations import parse_box, read_boxes
from toolkit import UserError


def read(text, frame_count=2):
    Path("groundtruth.txt").write_bytes(text.encode())
    return read_boxes(Path("groundtruth.txt"), frame_count)


@given(
    st.lists(st.floats(-1e4, 1e4), min_size=4, max_size=4),
    st.sampled_from([",", ", ", " , ", "\t", " ", "  ", ";", "; ", ",\t"]),
)
def test_any_separator_gives_the_same_box(box, separator):
    assert parse_box(separator.join(map(str, box))).tolist() == box


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1.5,2,30,40\r\n5,6,7,8\r\n",
        "Boxes of clip 7\n\nx,y,w,h\n1.5,2,30,40,\n\n5,6,7,8,\n,,,\n",
        "1,5;2;30;40\n5;6;7;8",
        "1,5\t2,0\t30,0\t40,0\n5\t6\t7\t8",
        '"1.5","2","30","40"\n# a note\n[5, 6, 7, 8]',
        "1.5,22,16,2,31.5,22,16,42\n5,6,12,6,12,14,5,14",
    ],
)
def test_untidy_files_and_polygons(text):
    assert read(text).tolist() == [[1.5, 2, 30, 40], [5, 6, 7, 8]]


def test_a_blank_line_is_a_frame_without_a_box_when_the_count_says_so():
    boxes = read("1,2,3,4\n\nNaN,NaN,NaN,NaN\n5,6,7,8\n\n", frame_count=4)
    assert np.isnan(boxes).all(axis=1).tolist() == [False, True, True, False]


@given(st.lists(st.booleans(), max_size=6).filter(any), st.sampled_from(["", "\n", "\n\n"]))
def test_blank_lines_keep_every_box_on_its_frame(has_box, spare):
    lines = [f"{frame},2,3,4\n" if boxed else "\n" for frame, boxed in enumerate(has_box)]
    lefts = read("".join(lines) + spare, len(lines))[:, 0]
    expected = np.flatnonzero(has_box).tolist()
    assert np.flatnonzero(~np.isnan(lefts)).tolist() == lefts[expected].tolist() == expected


@pytest.mark.parametrize("text", ["\n1,2,3,4\n", "A title\n\n\n1,2,3,4\n\n"])
def test_blank_lines_that_may_or_may_not_be_frames_are_refused(text):
    with pytest.raises(UserError, match="for 3 frames, so it is unclear which box is whose"):
        read(text, frame_count=3)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("1,2,3,4\n5,6,7", 2),
        ("1,1,2,3,4\n2,5,6,7,8", 1),
        ("x1,y1,x2,y2\n1,2,3,4", 1),
        ("#N/A,2,3,4\n5,6,7,8", 1),
        ("y,x,h,w\n1,2,3,4", 1),
        ("1,2,3,4\n__import__('os').getcwd()", 2),
    ],
)
def test_what_is_not_a_box_is_refused_by_line(text, line):
    with pytest.raises(UserError, match=f"groundtruth.txt, line {line}: expected x,y,width,height"):
        read(text)
