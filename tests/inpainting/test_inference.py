"""Using a model: any size, any colour mode, files and folders."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.inpainting.windows import fill_in_windows
from tests.inpainting.tiny import box_hole, picture
from toolkit.data.images import read_rgb, to_rgb

HOLE = box_hole()


@pytest.fixture
def inpaint(zits_run):
    Image.fromarray(HOLE).save("mask.png")
    Image.fromarray(picture(0)).save("photo.png")
    model = str(zits_run / "stages/lama")
    return lambda image, mask, out: main(["inpaint", model, image, mask, "-o", out])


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


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, ".png") for mode in ("RGB", "RGBA", "L", "LA", "P", "I;16")),
        ("CMYK", ".tif"),
        ("RGBA", ".webp"),
    ],
)
def test_every_mode_survives_outside_the_hole(inpaint, mode, suffix):
    photo = Image.fromarray(picture(2))
    if mode == "I;16":
        photo = Image.fromarray(np.asarray(photo)[..., 0] * np.uint16(251) + 3)
    photo = photo.convert(mode)
    if "A" in mode:
        photo.putalpha(Image.fromarray(picture(3)[..., 0]))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo.save(f"in{suffix}", icc_profile=profile, lossless=True, exact=True)
    inpaint(f"in{suffix}", "mask.png", f"out{suffix}")

    out = Image.open(f"out{suffix}")
    assert (out.mode, out.info["icc_profile"]) == (mode.replace("P", "RGB"), profile)
    before, after = np.asarray(photo.convert(out.mode)), np.asarray(out)
    assert np.array_equal(after[~HOLE], before[~HOLE])
    assert not np.array_equal(after[HOLE], before[HOLE])
    assert abs(to_rgb(out)[HOLE].mean() - to_rgb(photo)[HOLE].mean()) < 60
    if "A" in mode:
        assert np.array_equal(after[..., -1], before[..., -1])


@pytest.mark.parametrize(("source", "out"), [("in.png", "out.tif"), ("in.tif", "out.png")])
def test_sixteen_bit_colour_keeps_its_low_bits(inpaint, source, out):
    deep = picture(2) * np.uint16(256) + picture(4)
    cv2.imwrite(source, deep)
    inpaint(source, "mask.png", out)
    after = cv2.imread(out, cv2.IMREAD_UNCHANGED)
    assert np.array_equal(after[~HOLE], deep[~HOLE])
    assert abs(after[HOLE].mean() - deep[HOLE].mean()) < 60 * 256


def test_a_rotated_photo_takes_an_upright_mask(inpaint):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(picture(0))).save("turned.png", exif=exif)
    inpaint("turned.png", "mask.png", "a.png")
    inpaint("photo.png", "mask.png", "b.png")
    assert np.array_equal(read_rgb("a.png"), read_rgb("b.png"))


def test_an_empty_mask_returns_the_photo(inpaint):
    Image.new("L", (80, 60)).save("empty.png")
    inpaint("photo.png", "empty.png", "out.png")
    assert np.array_equal(read_rgb("out.png"), picture(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photo.png full.png out.png", "full.png is all hole"),
        ("photo.png small.png out.png", "small.png is 8×6, but photo.png is 80×60"),
        ("photo.png mask.png photo.png", "photo.png is one of the inputs"),
        ("photo.png mask.png out.xyz", "out.xyz must end in one of"),
        ("absent.png mask.png out.png", "absent.png does not exist"),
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


def copies(source, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, name)


def written(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.*"))


def test_folders_pair_by_stem_or_by_lamas_rule(inpaint, capsys):
    copies("photo.png", "in/a.JPG", "in/b.v2.png", "in/deep/c.png", "in/alone.png")
    copies(
        "mask.png",
        "m/A.bmp",
        "m/b.v2_mask001.png",
        "m/b.v2_mask002.png",
        "m/deep/c_mask.png",
        "m/x.png",
    )
    inpaint("in", "m", "out")
    assert written("out") == ["a.png", "b.v2_mask001.png", "b.v2_mask002.png", "deep/c.png"]
    warnings = capsys.readouterr().err
    assert "photos without a mask: alone.png" in warnings
    assert "masks without a photo: x.png" in warnings


def test_one_folder_may_hold_photos_masks_and_results(inpaint):
    copies("photo.png", "both/a.png")
    copies("mask.png", "both/a_mask000.png")
    for _ in range(2):
        inpaint("both", "both", "both/out")
    assert written("both/out") == ["a.png"]


def test_one_bad_pair_does_not_stop_the_rest(inpaint, capsys):
    copies("photo.png", "in/b.png")
    Path("in/a.png").write_text("broken")
    with pytest.raises(SystemExit, match="2"):
        inpaint("in", "mask.png", "out")
    assert written("out") == ["b.png"]
    assert "1 of the 2 photos could not be filled" in capsys.readouterr().err


def test_load_is_the_constructor_and_a_result_is_replaced(inpaint, zits_run):
    lama = str(zits_run / "stages/lama")
    Path("out.png").write_text("an earlier result")
    main(["inpaint", lama, "photo.png", "mask.png", "-o", "out.png", "--overwrite"])
    for inpainter in (Inpainter(lama), Inpainter.load(lama, device="cpu")):
        assert np.array_equal(inpainter("photo.png", "mask.png"), read_rgb("out.png"))
