"""Using a model: any size, the options, and mistakes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from recipes.cli import main
from recipes.inpainting import Inpainter, grow_hole
from recipes.inpainting.compositing import feathered
from recipes.inpainting.windows import fill_in_windows
from tests.inpainting.tiny import box_hole, picture
from toolkit import UserError
from toolkit.data.images import read_rgb

HOLE = box_hole()
RED = np.uint8([255, 0, 0])


@pytest.mark.parametrize("size", [(17, 31), (60, 80), (3, 200), (250, 333)])
def test_only_the_hole_changes_and_its_content_does_not_matter(zits_run, size):
    inpainter, rgb, hole = Inpainter(zits_run), picture(1, *size), box_hole(*size)
    filled = np.asarray(inpainter(rgb, hole))
    assert np.array_equal(filled[~hole], rgb[~hole])
    assert filled[hole].std() > 0
    noise = np.random.default_rng(0).integers(256, size=rgb.shape, dtype=np.uint8)
    assert np.array_equal(inpainter(np.where(hole[..., None], noise, rgb), hole), filled)


@given(st.integers(1, 400), st.integers(2, 400), st.integers(0, 999))
def test_windows_fill_every_hole_pixel_and_stay_small(height, width, seed):
    rng, hole = np.random.default_rng(seed), np.zeros((height, width), np.uint8)
    for _ in range(rng.integers(1, 6)):
        ends = rng.integers((width, height), size=(2, 2)).tolist()
        cv2.line(hole, *ends, 1, int(rng.choice([1, 3, 20, 150])))
    hole[0, 0] = 0

    def fill(rgb, window_hole):
        assert all(32 <= side <= 64 and side % 8 == 0 for side in window_hole.shape)
        assert not rgb[window_hole].any()
        return np.full_like(rgb, 200)

    filled = fill_in_windows(fill, np.full((height, width, 3), 200, np.uint8), hole > 0, 64)
    assert (filled == 200).all()


def test_a_scratch_is_filled_at_full_resolution():
    rgb = np.random.default_rng(0).choice(np.uint8([0, 255]), (300, 500, 3))
    hole, greys = np.zeros((300, 500), bool), []
    hole[150:153] = True

    def fill(window, _):
        greys.append(((window > 0) & (window < 255)).any())
        return window

    fill_in_windows(fill, rgb, hole, 64)
    assert len(greys) > 5
    assert not any(greys)


def test_a_mask_may_come_as_a_model_returns_it(zits_run):
    inpainter, batch = Inpainter(zits_run / "stages/lama"), torch.from_numpy(HOLE)[None, None]
    logits = np.where(HOLE, np.linspace(0.1, 9, 80), -12)
    for mask in (HOLE[..., None] * np.uint8(255), HOLE[None], batch, batch.half(), logits[None]):
        assert np.array_equal(inpainter(picture(0), mask), inpainter(picture(0), HOLE))


def test_an_empty_mask_returns_the_photo(inpaint):
    Image.new("L", (80, 60)).save("empty.png")
    inpaint("photo.png", "empty.png", "out.png")
    assert np.array_equal(read_rgb("out.png"), picture(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photo.png full.png out.png", "full.png is all hole"),
        ("photo.png small.png out.png", "small.png is 8×6, but photo.png is 80×60"),
        ("photo.png mask.png photo.png", "photo.png exists; add --overwrite"),
        ("photo.png mask.png out.xyz", "out.xyz must end in one of"),
        ("absent.png mask.png out.png", "absent.png does not exist"),
        ("photo.png mask.png photo.png --skip_existing", "photo.png exists; add --overwrite"),
        ("photo.png mask.png small.png", "small.png exists; add --overwrite"),
        ("photo.png mask.png out.png --grow -1", "grow must be 0 or more"),
        ("photo.png mask.png out.png --grow 40 --feather 40", "lower grow or feather"),
        ("photo.png mask.png out.png --format jpg", "ask for different formats"),
        ("photo.png mask.png out --format gif", "the format must be png, jpg"),
        ("text.png mask.png out.png", "text.png is not an image"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(inpaint, capsys, arguments, message):
    Image.new("L", (80, 60), 255).save("full.png")
    Image.new("L", (8, 6)).save("small.png")
    Path("text.png").write_text("hello")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    with pytest.raises(SystemExit, match="2"):
        inpaint(*arguments.split())
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_load_is_the_constructor_and_a_result_is_replaced(inpaint, zits_run):
    lama = str(zits_run / "stages/lama")
    Path("out.png").write_text("an earlier result")
    main(["inpaint", lama, "photo.png", "mask.png", "-o", "out.png", "--overwrite"])
    for inpainter in (Inpainter(lama), Inpainter.load(lama, device="cpu")):
        assert np.array_equal(inpainter("photo.png", "mask.png"), read_rgb("out.png"))


def test_growing_takes_in_the_rim_that_a_tight_mask_leaves(inpaint):
    Image.fromarray(np.where(grow_hole(HOLE, 2)[..., None], RED, picture(0))).save("rim.png")
    inpaint("rim.png", "mask.png", "a.png", "--grow", "2")
    Image.fromarray(grow_hole(HOLE, 2)).save("wide.png")
    inpaint("photo.png", "wide.png", "b.png")
    assert np.array_equal(read_rgb("a.png"), read_rgb("b.png"))


@pytest.mark.parametrize("scale", [1, 257])
def test_feathering_fades_the_fill_out_past_the_hole(inpaint, scale):
    photo = picture(0).astype(np.uint8 if scale == 1 else np.uint16) * scale
    cv2.imwrite("in.png", photo)
    inpaint("in.png", "mask.png", "hard.png", "--grow", "4")
    inpaint("in.png", "mask.png", "soft.png", "--feather", "4")
    hard, soft = (cv2.imread(name, cv2.IMREAD_UNCHANGED) for name in ("hard.png", "soft.png"))
    share = feathered(HOLE, 4)[..., None] / 255
    assert np.abs(soft - (share * hard + (1 - share) * photo)).max() <= 1
    assert np.array_equal(soft[HOLE], hard[HOLE])


def test_a_mask_that_may_be_inverted_is_explained_and_can_be(inpaint, capsys):
    Image.fromarray(~HOLE).save("black.png")
    inpaint("photo.png", "black.png", "a.png")
    assert "black.png was read so that white is the hole: 91%" in capsys.readouterr().err
    inpaint("photo.png", "black.png", "b.png", "--invert_mask")
    inpaint("photo.png", "mask.png", "c.png")
    assert np.array_equal(read_rgb("b.png"), read_rgb("c.png"))
    assert not capsys.readouterr().err


def test_fill_file_replaces_a_file_only_if_asked(inpaint, zits_run):
    inpainter = Inpainter(zits_run / "stages/lama")
    inpainter.fill_file("photo.png", HOLE, "~/filled.png")
    assert not Path("~").exists()
    for out in ("photo.png", "~/filled.png", "mask.png"):
        with pytest.raises(UserError, match="exists; add --overwrite"):
            inpainter.fill_file("photo.png", "mask.png", out)
    assert np.array_equal(read_rgb("photo.png"), picture(0))
    with ThreadPoolExecutor() as pool:
        pool.submit(inpainter.fill_file, "photo.png", HOLE, "photo.png", overwrite=True).result()
    assert np.array_equal(read_rgb("photo.png"), read_rgb("home/filled.png"))
