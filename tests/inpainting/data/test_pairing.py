"""Folders: which photo goes with which mask, and what may be replaced."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from recipes.inpainting import Inpainter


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
        inpaint("both", "both", "both/out", "--overwrite")
    assert written("both/out") == ["a.png"]


def test_one_bad_pair_does_not_stop_the_rest(inpaint, capsys):
    copies("photo.png", "in/b.png")
    Path("in/a.png").write_text("broken")
    with pytest.raises(SystemExit, match="2"):
        inpaint("in", "mask.png", "out")
    assert written("out") == ["b.png"]
    assert "1 of the 2 photos could not be filled" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("format", "names", "kinds"),
    [
        (".JPG", ["a.jpg", "b.jpg", "c.jpg"], ["JPEG"] * 3),
        ("same", ["a.JPEG", "b.tif", "c.png"], ["JPEG", "TIFF", "PNG"]),
    ],
)
def test_a_folder_takes_a_format(inpaint, format, names, kinds):
    copies("photo.png", "in/a.JPEG", "in/b.tif", "in/c.gif")
    inpaint("in", "mask.png", "out", "--format", format)
    assert written("out") == names
    assert [Image.open(f"out/{name}").format for name in names] == kinds


def test_an_interrupted_folder_carries_on(inpaint, zits_run, capsys):
    copies("photo.png", "in/a.png", "in/b.png")
    copies("mask.png", "out/a.png")
    inpainter = Inpainter(zits_run / "stages/lama")
    assert inpainter.fill_folder("in", "mask.png", "out", skip_existing=True) == [Path("out/b.png")]
    inpaint("in", "mask.png", "out", "--skip_existing")
    assert "skipping 2 of 2" in capsys.readouterr().out
    assert Path("out/a.png").read_bytes() == Path("mask.png").read_bytes()
    inpainter.fill_folder("in", "mask.png", "out", overwrite=True)
    assert Path("out/a.png").read_bytes() == Path("out/b.png").read_bytes()


def test_one_existing_file_stops_a_folder_before_any_work(inpaint, capsys):
    copies("photo.png", "album/small/a.png", "album/small/b.png")
    Path("album/b.png").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        inpaint("album/small", "mask.png", "album", "--format", "same")
    assert "album/b.png exists; add --overwrite" in capsys.readouterr().err
    assert (Path("album/b.png").read_text(), Path("album/a.png").exists()) == ("mine", False)
    inpaint("album/small", "mask.png", "album", "--overwrite")
    assert Image.open("album/b.png").size == (80, 60)


@pytest.mark.parametrize("other", ["in/a.jpg", "in/mask.png"])
def test_no_result_may_spoil_another_photos_files(inpaint, capsys, other):
    copies("photo.png", "in/a.png", other)
    with pytest.raises(SystemExit, match="2"):
        inpaint("in", "mask.png", ".", "--overwrite")
    assert "another photo's input or result" in capsys.readouterr().err
    assert not Path("a.png").exists()
