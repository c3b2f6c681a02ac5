"""Whatever a file or a flag holds, a parser gives a result or a `UserError`."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recipes.tracking.config import Config
from recipes.tracking.data import annotations
from recipes.tracking.data.sources import open_collections
from tests.tracking.footage import moving_square, write_frames
from toolkit import UserError, load_config

WORDS = ["", "0", "1", "20", "-3", "2.5", "1e308", "1e999", "nan", "x", "²", "\0", "[", "]", '"']
CELLS = st.sampled_from([*WORDS, "[1, 2, 30, 40]", "[96, 64]", "1.jpg", "a" * 300]) | st.text()
LINES = st.builds(str.join, st.sampled_from([",", ";", "\t", ", "]), st.lists(CELLS, max_size=8))
CONTENTS = st.lists(LINES, max_size=4).map("\n".join).map(str.encode) | st.binary()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | CELLS | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(CELLS, inner, max_size=2),
    max_leaves=5,
)
many = settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def image(private_folders):
    write_frames(".", moving_square(1)[0], "{}.jpg")


def check_opens_or_is_refused(name):
    with suppress(UserError):
        track = next(open_collections(name, ["train"], Path("cache")))[1].clip(0, None).track
        assert track.boxes.shape == (len(track.absent), 4)
        assert len(track.usable)


@many
@given(CONTENTS, LINES)
def test_boxes_and_flags(content, line):
    Path("file.txt").write_bytes(content)
    with suppress(UserError):
        assert annotations.read_boxes(Path("file.txt"), 2).shape[1:] == (4,)
    with suppress(UserError):
        assert annotations.read_flags(Path("file.txt"), 2).shape == (2,)
    with suppress(UserError):
        assert annotations.parse_box_flag(line).shape == (4,)


@many
@given(st.integers(0, 5), CELLS, st.just(b"") | CONTENTS)
def test_the_originals_csv(column, cell, rest):
    row = ["7", "0", "1.jpg", "[1, 2, 30, 40]", "[96, 64]", "1"]
    row[column] = cell
    text = 'track_id,frame_index,img_path,bbox,frame_shape,presence\n"' + '","'.join(row) + '"\n'
    Path("table.csv").write_bytes(text.encode() + rest)
    check_opens_or_is_refused("table.csv")


@many
@given(st.data(), VALUES)
def test_coco(data, value):
    picture = {"id": 1, "file_name": "1.jpg", "width": 96, "height": 64}
    item = {"image_id": 1, "bbox": [1, 2, 30, 40], "iscrowd": 0}
    content = {"images": [picture], "annotations": [item]}
    part = data.draw(st.sampled_from([picture, item, content]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    Path("table.json").write_text(json.dumps(content))
    check_opens_or_is_refused("table.json")


@many
@given(
    st.sampled_from(
        [
            *("model.model_size", "model.max_layer", "tracker.search_context", "tracker.windowing"),
            *("sizes.search_image_shift", "train.datasets", "val.datasets", "max_epochs"),
        ]
    ),
    VALUES,
)
def test_the_originals_settings(key, value):
    with suppress(UserError):
        assert load_config(Config, **{key: value}).steps >= 0
