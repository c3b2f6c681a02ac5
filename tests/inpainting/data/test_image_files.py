"""Results keep their photo's colour mode, depth and metadata."""

import resource
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms
from PIL.ExifTags import GPS, IFD, Base

from tests.inpainting.tiny import box_hole, picture
from toolkit.data.images import read_rgb, to_rgb

HOLE = box_hole()
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
NOTICE = "© Müller".encode()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"/>'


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
    photo.save(f"in{suffix}", icc_profile=PROFILE, lossless=True, exact=True)
    inpaint(f"in{suffix}", "mask.png", f"out{suffix}")

    out = Image.open(f"out{suffix}")
    assert (out.mode, out.info["icc_profile"]) == (mode.replace("P", "RGB"), PROFILE)
    before, after = np.asarray(photo.convert(out.mode)), np.asarray(out)
    assert np.array_equal(after[~HOLE], before[~HOLE])
    assert not np.array_equal(after[HOLE], before[HOLE])
    assert abs(to_rgb(out)[HOLE].mean() - to_rgb(photo)[HOLE].mean()) < 60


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


def camera_exif(orientation):
    nested = Image.Exif()
    nested.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = "2020:01:02 03:04:05"
    nested.get_ifd(IFD.GPSInfo)[GPS.GPSLatitudeRef] = "N"
    exif = Image.Exif()
    exif.load(nested.tobytes())  # Pillow writes nested tags to a TIFF only once they are linked.
    exif.update({Base.Make: "Example", Base.Copyright: NOTICE, Base.Orientation: orientation})
    return exif


@pytest.mark.parametrize("source", ["in.jpg", "in.png", "in.tif"])
@pytest.mark.parametrize("out", ["out.jpg", "out.png", "out.tif", "out.webp"])
def test_metadata_goes_from_any_format_to_any(inpaint, source, out):
    turned = Image.fromarray(np.rot90(picture(0)))
    turned.save(source, exif=camera_exif(6), dpi=(300, 300), icc_profile=PROFILE)
    inpaint(source, "mask.png", out)
    result = Image.open(out)
    exif = result.getexif()
    assert (exif[Base.Make], exif[Base.Copyright].encode("latin-1")) == ("Example", NOTICE)
    assert exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] == "2020:01:02 03:04:05"
    assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitudeRef] == "N"
    assert (round(exif[Base.XResolution]), result.info["icc_profile"]) == (300, PROFILE)
    assert np.abs(read_rgb(out).astype(int) - read_rgb(source))[~HOLE].mean() < 2


@pytest.mark.parametrize("out", ["out.jpg", "out.png", "out.tif", "out.webp"])
def test_xmp_is_kept(inpaint, out):
    Image.fromarray(picture(0)).save("in.jpg", xmp=XMP)
    inpaint("in.jpg", "mask.png", out)
    assert Image.open(out).info["xmp"] == XMP


def test_a_thumbnail_of_the_unfilled_photo_is_dropped(inpaint):
    Image.fromarray(picture(0)).save("in.jpg", exif=camera_exif(1).tobytes() + b"a thumbnail")
    inpaint("in.jpg", "mask.png", "out.jpg")
    assert b"a thumbnail" not in Path("out.jpg").read_bytes()


@pytest.mark.parametrize("out", ["out.tif", "out.png"])
def test_a_planar_scan_keeps_its_depth_resolution_and_copyright(inpaint, out):
    deep = picture(2) * np.uint16(256) + picture(4)
    tags = {"resolution": (600, 600), "extratags": [(Base.Copyright, "s", 0, NOTICE, True)]}
    tifffile.imwrite("in.tif", np.moveaxis(deep, 2, 0), photometric="rgb", planarconfig=2, **tags)
    inpaint("in.tif", "mask.png", out)
    is_tiff = out == "out.tif"
    after = tifffile.imread(out) if is_tiff else cv2.imread(out, cv2.IMREAD_UNCHANGED)[..., ::-1]
    assert np.array_equal(after[~HOLE], deep[~HOLE])
    result = Image.open(out)
    assert round(result.info["dpi"][0]) == 600
    assert result.getexif()[Base.Copyright].encode("latin-1") == NOTICE


@pytest.mark.parametrize("channels", [0, slice(3)])
def test_floats_stay_floats(inpaint, channels):
    floats = picture(2)[..., channels] / np.float32(255)
    floats[0, 0], floats[HOLE] = 1.02, np.nan
    tifffile.imwrite("in.tif", floats, photometric="rgb" if channels else None)
    inpaint("in.tif", "mask.png", "out.tif")
    after = tifffile.imread("out.tif")
    assert np.array_equal(after[~HOLE], floats[~HOLE])
    assert abs(after[HOLE].mean() - picture(2)[HOLE][:, channels].mean() / 255) < 0.25


def test_heic_is_read_from_a_folder(inpaint):
    Path("in").mkdir()
    pillow_heif.from_pillow(Image.fromarray(picture(0))).save(
        "in/a.HEIC", exif=camera_exif(1).tobytes()
    )
    inpaint("in", "mask.png", "out")
    assert np.array_equal(read_rgb("out/a.png")[~HOLE], read_rgb("in/a.HEIC")[~HOLE])
    assert Image.open("out/a.png").getexif()[Base.Make] == "Example"


@pytest.mark.parametrize("out", ["out/a.jpg", "out/a.png", "out/a.tif"])
def test_a_full_disk_is_reported_and_the_earlier_result_stays(inpaint, capsys, out):
    inpaint("photo.png", "mask.png", out)
    before, limits = Path(out).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(SystemExit, match="2"):
            inpaint("photo.png", "mask.png", out, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {out}: File too large" in capsys.readouterr().err
    assert [path.read_bytes() for path in Path("out").iterdir()] == [before]
