import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from toolkit import SkipSample, UserError
from toolkit.data import open_image, open_photos, read_deep_tiff, read_rgb
from toolkit.data.lists import read_image_list

CACHE = Path("cache")
RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = RGB[..., 0]
DEEP = RGB * np.uint16(257)
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}
TIFFS = {
    "planar": (DEEP.transpose(2, 0, 1), PLANAR),
    "planar, lzw": (DEEP.transpose(2, 0, 1), PLANAR | {"compression": "lzw"}),
    "planar, 8 bits": (RGB.transpose(2, 0, 1), PLANAR),
    "big-endian": (DEEP, {"byteorder": ">"}),
    "tiled, bigtiff": (DEEP, {"tile": (16, 16), "bigtiff": True}),
    "alpha": (np.dstack([DEEP, DEEP[..., 0]]), {"extrasamples": ["unassalpha"]}),
    "float colour": (np.float32(RGB / 255), {"photometric": "rgb"}),
    "half float": (np.float16(GREY / 255), {}),
    "double": (GREY / 255, {}),
    "float to 255": (np.float32(GREY), {}),
    "float to 65535": (np.float32(DEEP[..., 0]), {}),
    "12 bits": (np.uint16((GREY / 255 * 4095).round()), {"bitspersample": 12}),
    "32 bits": (GREY * np.uint32(0x01010101), {}),
    "white is zero": (65535 - DEEP[..., 0], {"photometric": "miniswhite"}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_of_any_layout_is_the_same_image(kind):
    pixels, options = TIFFS[kind]
    tifffile.imwrite("image.tif", pixels, **options)
    expected = RGB if pixels.ndim == 3 else np.dstack([GREY] * 3)
    assert np.array_equal(read_rgb("image.tif"), expected)


@pytest.mark.parametrize("bright", [1.02, 40, np.inf])
def test_a_highlight_does_not_darken_a_float_image(bright):
    pixels, expected = np.float32(GREY / 255), GREY.copy()
    pixels[0, 0], expected[0, 0] = bright, 255
    tifffile.imwrite("image.tif", pixels)
    assert np.array_equal(read_rgb("image.tif")[..., 0], expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_upright_and_keeps_its_metadata(orientation):
    tags = [
        (ExifTags.Base.Orientation, "H", 1, orientation),
        (ExifTags.Base.Copyright, "s", 0, "Me"),
    ]
    tifffile.imwrite("deep.tif", DEEP, resolution=(600, 600), extratags=tags, iccprofile=b"icc")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB).save("same.png", exif=exif)
    image, upright = open_image("deep.tif"), read_rgb("same.png")
    assert np.array_equal(image, upright)
    assert np.array_equal(read_deep_tiff("deep.tif"), upright * np.uint16(257))
    assert (image.info["dpi"], image.info["icc_profile"]) == ((600, 600), b"icc")
    assert dict(image.getexif())[ExifTags.Base.Copyright] == "Me"


@given(st.sampled_from(["image.tif", "image.heic"]), st.integers(0, 900), st.binary(max_size=2))
def test_a_damaged_file_gives_an_image_or_is_named(name, place, patch):
    if not Path(name).exists():
        tifffile.imwrite("image.tif", DEEP, compression="lzw")
        Image.fromarray(RGB).save("image.heic")
    content = Path(name).read_bytes()
    place %= len(content)
    damaged = content[:place] + (patch and patch + content[place + len(patch) :])
    try:
        assert read_rgb(damaged, "the file").shape[2] == 3
    except SkipSample as reason:
        assert str(reason).startswith("the file")


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(RGB).save(name, "PNG")


def test_heic_is_read_upright(capsys):
    write("photos/a.png")
    halves = np.repeat(np.uint8([[[200, 30, 30]], [[30, 30, 200]]]), 32, 0).repeat(96, 1)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(halves)).save("photos/IMG.HEIC", exif=exif.tobytes(), quality=95)
    photo = open_photos("photos", CACHE)[0]
    assert np.abs(photo.rgb(at_least=8).astype(int) - halves).mean() < 5
    assert capsys.readouterr().err == ""


def test_what_is_left_out_of_a_folder_is_counted_and_named(capsys, monkeypatch):
    raw = [f"p/{number}.CR2" for number in range(9)]
    write("p/#1.png", "p/z.psd", "p/.old/b.png", "p/.DS_Store", "p/locked/c.png", *raw)
    scandir = os.scandir

    def refusing(folder):
        if folder.endswith("locked"):
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    assert open_photos("p", CACHE).names == ["#1.png"]
    unreadable, others = capsys.readouterr().err.splitlines()
    assert "may not read: 1 (p/locked)" in unreadable
    assert all(word in others for word in ("11 (", ".old/", ".CR2", "z.psd"))


def test_what_is_left_out_of_a_list_is_counted_and_named(capsys):
    write("#1.png", "a.png", "b.cr2", "c.psd")
    Path("list.txt").write_text("b.cr2\n# A comment\n#1.png\na.png\nc.psd\n# a.png\n")
    assert open_photos("list.txt", CACHE).names == ["#1.png", "a.png"]
    warnings = capsys.readouterr().err
    assert "2 (b.cr2, c.psd)" in warnings
    assert "as comments: 1 (# a.png)" in warnings


pieces = st.sampled_from([*"#~/\\\"', ;\0\r\n", "..", "p/", "a.png", "b.JPG", "\n", "x" * 300])


@given(st.lists(pieces, max_size=8).map("".join))
def test_any_list_gives_images_or_a_user_error(text):
    write("p/a.png")
    Path("list.txt").write_text(f"{text}\np/a.png")
    try:
        root, names = read_image_list(Path("list.txt"))
    except UserError as error:
        assert "list.txt" in str(error)
    else:
        assert Path(root + names[-1]).samefile("p/a.png")
