"""Masks as editors and labelling tools save them."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from recipes.inpainting.data.masks import read_mask
from tests.inpainting.tiny import box_hole, picture

HOLE = box_hole()
WHITE = HOLE * np.uint8(255)
LEFT = np.indices(HOLE.shape)[1] < 40
SOFT = cv2.GaussianBlur(WHITE, (0, 0), 3)


def two_parts(left, right, dtype=np.uint8):
    values = np.where(LEFT[..., None], left, right) * HOLE[..., None]
    return values.astype(dtype).squeeze()


def layer(colour, alpha):
    return np.dstack([np.broadcast_to(colour, (*HOLE.shape, 3)), alpha]).astype(np.uint8)


def palette(indices, colours, **info):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette(colours)
    image.info |= info
    return image


def jpeg(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return Image.open(file)


def hole_in(mask):
    return read_mask(mask).hole


def opened(mask):
    return mask if isinstance(mask, Image.Image) else Image.fromarray(mask)


CLEAR = {
    "bool": HOLE,
    "0 and 1": HOLE.astype(np.uint8),
    "16 bits": HOLE * np.uint16(65535),
    "float": HOLE.astype(np.float32),
    "blue": HOLE[..., None] * np.uint8([0, 0, 255]),
    "opaque RGBA": Image.fromarray(HOLE).convert("RGBA"),
    "unused alpha": layer(WHITE[..., None], 0 * WHITE),
    "CMYK": Image.fromarray(HOLE).convert("CMYK"),
    "JPEG": jpeg(WHITE),
    "off-black": np.maximum(WHITE, 16),
    "palette": palette(HOLE, [0, 0, 0, 128, 0, 0]),
    "labels 1 and 2": two_parts(1, 2),
    "labels 3 and 90": two_parts(3, 90),
    "16-bit labels": two_parts(7, 26001, np.uint16),
    "32-bit labels": two_parts(1, 300, np.int32),
    "coloured labels": two_parts([255, 0, 0], [0, 0, 64]),
    "palette labels": palette(two_parts(1, 2), [0, 0, 0, 192, 0, 0, 0, 64, 0]),
    "palette on clear": palette(HOLE, [255, 255, 255, 0, 0, 0], transparency=0),
    "black on clear": layer(0, WHITE),
    "white on clear": np.dstack([WHITE * 0 + 255, WHITE]),
    "faint red on clear": layer([255, 0, 0], WHITE // 4),
    "two colours on clear": layer(two_parts([255, 0, 0], [0, 0, 0]), WHITE),
    "erased photo": layer(picture(0), ~WHITE),
    "erased and zeroed": layer(picture(0) * ~HOLE[..., None], ~WHITE),
    "erased grey photo": np.dstack([picture(0)[..., 0], ~WHITE]),
    "erased drawing": layer(np.where(LEFT[..., None], [200, 0, 0], [0, 90, 0]), ~WHITE),
}


@pytest.mark.parametrize("name", CLEAR)
def test_a_mask_gives_the_same_hole_however_it_was_saved(name):
    reading = read_mask(opened(CLEAR[name]))
    assert np.array_equal(reading.hole, HOLE)
    assert not reading.is_ambiguous


@pytest.mark.parametrize(
    "mask",
    [
        SOFT,
        SOFT // 3,
        SOFT * np.uint16(257),
        SOFT / np.float32(255),
        layer(255, SOFT),
        layer(SOFT[..., None], SOFT),
        np.tile(np.linspace(0, 255, 3000).astype(np.uint8), (4, 1)),
    ],
)
def test_a_soft_mask_is_cut_at_half_its_peak(mask):
    levels = mask[..., -1] if mask.ndim == 3 else mask
    assert np.array_equal(hole_in(opened(mask)), levels > levels.max() / 2)


def test_a_soft_black_brush_is_read_by_its_opacity():
    assert np.array_equal(hole_in(opened(layer(~SOFT[..., None], SOFT))), SOFT.max() / 2 < SOFT)


@pytest.mark.parametrize(
    ("mask", "hole", "rule"),
    [
        (~WHITE, ~HOLE, "white is the hole"),
        (two_parts(255, 100), HOLE & LEFT, "dark grey is not"),
        (layer(0, ~WHITE), HOLE, "transparency is the hole"),
        (layer(255, ~WHITE), ~HOLE, "what is painted"),
        (layer(picture(0), WHITE), ~HOLE, "what is erased"),
        (layer(WHITE[..., None], 255 * LEFT), HOLE & LEFT, "transparency is not"),
    ],
)
def test_an_ambiguous_mask_says_how_it_was_read(mask, hole, rule):
    reading = read_mask(opened(mask))
    assert np.array_equal(reading.hole, hole)
    assert reading.is_ambiguous
    assert rule in reading.rule
