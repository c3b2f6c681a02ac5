"""What a photo keeps through a fill, and what it must not keep. These need no network."""

import base64
import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

from recipes.inpainting import grow_hole
from recipes.inpainting.compositing import Patch, feathered
from recipes.inpainting.picture import Picture
from tests.inpainting.tiny import box_hole, picture

HOLE = box_hole()
RGB = picture(0)
DEEP = RGB * np.uint16(256) + picture(4)
TEN_BITS = DEEP >> 6
OUTPUTS = ["out.jpg", "out.png", "out.tif", "out.webp"]
Image.fromarray(RGB).resize((16, 12)).save(_file := io.BytesIO(), "JPEG")
PREVIEW = _file.getvalue()
ENCODED = base64.b64encode(PREVIEW).decode()
XMP = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description
 xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:img="http://ns.adobe.com/xap/1.0/g/img/" xmlns:new="urn:unknown" xmp:Rating="4"
 new:Data="secret" dc:source="{ENCODED}"><dc:title>A title</dc:title><!-- {ENCODED} -->
<xmp:Thumbnails><img:image>{ENCODED}</img:image></xmp:Thumbnails><new:Map>secret</new:Map>
</rdf:Description></rdf:RDF></x:xmpmeta>""".encode()
CAPTION = b"\x1c\x02\x78\x00\x07Caption"
IPTC = CAPTION + b"\x1c\x02\xca\x00\x06secret\0"


def grey_fill(hole=HOLE):
    return Patch(np.full_like(RGB, 128), feathered(hole, 0))


def fill(source, out, **options):
    Picture.open(source).patched(grey_fill()).save(Path(out), **options)
    return out


def save_with_previews(name):
    exif = Image.Exif()
    exif.update({Base.Make: "Example", Base.DNGPrivateData: b"secret", Base.XPComment: PREVIEW})
    exif[IFD.Exif] = {Base.MakerNote: b"secret", Base.UserComment: PREVIEW, Base.LensModel: "Lens"}
    exif[IFD.GPSInfo] = {GPS.GPSMapDatum: "WGS-84"}
    texts = PngImagePlugin.PngInfo()
    texts.add_itxt("XML:com.adobe.xmp", XMP)
    texts.add_text("Description", ENCODED)
    texts.add_text("workflow", "secret")
    if name == "in.tif":
        exif.update({Base.XMLPacket: XMP, Base.ImageResources: b"secret"})
    options = {"exif": exif.tobytes(), "xmp": XMP, "pnginfo": texts, "comment": ENCODED}
    Image.fromarray(RGB).save(name, dpi=(300, 300), **options)


@pytest.mark.parametrize("out", OUTPUTS)
@pytest.mark.parametrize("source", ["in.jpg", "in.png", "in.tif", "in.webp", "in.heic"])
def test_only_descriptive_tags_are_kept(source, out):
    save_with_previews(source)
    content = Path(fill(source, out)).read_bytes()
    assert not [part for part in (b"secret", PREVIEW, ENCODED[:60].encode()) if part in content]
    assert all(part in content for part in (b"Example", b"Lens", b"WGS-84", b"A title", b'g="4"'))


@pytest.mark.parametrize("out", OUTPUTS)
def test_stripping_keeps_only_colour_and_resolution(inpaint, out):
    save_with_previews("in.jpg")
    inpaint("in.jpg", "mask.png", out, "--strip_metadata")
    content, result = Path(out).read_bytes(), Image.open(out)
    assert not [part for part in (b"Example", b"Lens", b"WGS-84", b"A title") if part in content]
    assert round(result.getexif().get(Base.XResolution) or result.info["dpi"][0]) == 300


def test_iptc_keeps_its_caption_and_loses_its_preview(capsys):
    tags = [
        (Base.IPTCNAA, "I", 6, struct.unpack("<6I", IPTC)),
        (Base.XMLPacket, "B", len(XMP), XMP),
    ]
    tifffile.imwrite("in.tif", DEEP, extratags=tags)
    for source, out in (("in.tif", "a.jpg"), ("a.jpg", "b.tif")):
        info = Picture.open(fill(source, out)).image.info
        assert (info["iptc"], b"A title" in info["xmp"]) == (CAPTION, True)
    fill("b.tif", "c.bmp")
    warnings = capsys.readouterr().err
    assert "a.jpg cannot hold this of in.tif: more than 8 bits" in warnings
    assert "c.bmp cannot hold this of b.tif: EXIF, XMP, IPTC" in warnings


def heic(pixels, mode, **options):
    file = io.BytesIO()
    pillow_heif.from_bytes(mode, (80, 60), pixels.tobytes()).save(file, quality=-1, **options)
    return file.getvalue()


DEEP_FILES = {
    "heic": lambda: heic(DEEP, "RGB;16", chroma=444, matrix_coefficients=0),
    "avif": lambda: imagecodecs.avif_encode(TEN_BITS, level=100, bitspersample=10, speed=10),
    "jp2": lambda: imagecodecs.jpeg2k_encode(TEN_BITS, level=0, bitspersample=10),
    "ppm": lambda: b"P6 80 60 1023\n" + TEN_BITS.astype(">u2").tobytes(),
    "16.ppm": lambda: b"P6 80 60 65535\n" + DEEP.astype(">u2").tobytes(),
    "pgm": lambda: b"P5 80 60 65535\n" + DEEP[..., 0].astype(">u2").tobytes(),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
def test_depth_survives_several_fills(kind, capsys):
    Path(f"in.{kind}").write_bytes(DEEP_FILES[kind]())
    first, other = Picture.open(f"in.{kind}"), np.roll(HOLE, 9, 1)
    first.patched(grey_fill()).patched(grey_fill(other)).save(Path("out" + first.suffix))
    after, holes = imagecodecs.imread("out.png").astype(int), HOLE | other
    expected = DEEP[..., 0] if kind == "pgm" else DEEP
    assert np.abs(after - expected)[~holes].max() <= 64
    assert np.abs(first.deep - expected.astype(int)).max() <= 64
    assert (after[holes] == 128 * 257).all()
    assert not capsys.readouterr().err


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
def test_a_grey_png_keeps_its_transparent_level(bits):
    row = b"\0" + b"\xff" * bits + b"\x55" * 9 * bits
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 80, 60, bits, 0, 0, 0, 0),
        b"tRNS" + struct.pack(">H", 2**bits - 1),
        b"IDAT" + zlib.compress(row * 60),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    Path("in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    alpha = np.asarray(Image.open(fill("in.png", "out.png")).convert("RGBA"))[..., 3]
    assert alpha[0].tolist() == [0] * 8 + [255] * 72


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_an_object_on_a_clear_background_goes(dtype):
    canvas, white = np.zeros((60, 80, 4), dtype), np.iinfo(dtype).max
    canvas[:, -3:] = canvas[HOLE] = white
    imagecodecs.imwrite("in.png", canvas)
    alpha = imagecodecs.imread(fill("in.png", "out.png"))[..., 3]
    assert (alpha[:, :-3].max(), alpha[:, -3:].min()) == (0, white)


@pytest.mark.parametrize("softness", [0, 4])
def test_an_erased_photo_is_its_own_mask(inpaint, softness):
    Image.fromarray(np.dstack([RGB, ~feathered(HOLE, softness)])).save("erased.png")
    inpaint("erased.png", "erased.png", "a.png")
    Image.fromarray(grow_hole(HOLE, softness)).save("whole.png")
    inpaint("photo.png", "whole.png", "b.png")
    assert np.array_equal(Image.open("a.png"), Image.open("b.png").convert("RGBA"))


def test_colours_under_clear_pixels_do_not_reach_the_fill():
    canvas = np.zeros((60, 80, 4), np.uint8)
    canvas[:, 40:] = 90, 140, 60, 255
    assert (Picture(Image.fromarray(canvas)).colours(HOLE)[0] == (90, 140, 60)).all()


@pytest.mark.parametrize("channels", [0, slice(3)])
def test_a_dim_scan_is_filled_as_well_as_a_bright_one(inpaint, channels):
    levels = RGB[..., channels].copy()
    levels[0, 0] = 255
    Image.fromarray(levels).save("bright.png")
    tifffile.imwrite("dim.tif", levels * np.uint16(16))
    inpaint("bright.png", "mask.png", "a.tif")
    inpaint("dim.tif", "mask.png", "b.tif")
    assert np.array_equal(tifffile.imread("b.tif"), np.uint16(Image.open("a.tif")) * 16)


def test_premultiplied_colour_is_read_straight():
    tifffile.imwrite("in.tif", np.full((60, 80, 4), 13107, np.uint16), extrasamples=["assocalpha"])
    assert Picture.open("in.tif").deep[0, 0].tolist() == [65535, 65535, 65535, 13107]


def shown(name, colour):
    """Return the sRGB colour that a viewer shows for `colour` in this file."""
    profile = io.BytesIO(Image.open(name).info["icc_profile"])
    swatch, srgb = Image.new("RGB", (1, 1), colour), ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(swatch, profile, srgb).getpixel((0, 0))


@pytest.mark.parametrize("out", OUTPUTS)
def test_colour_stated_without_a_profile_is_kept(out):
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100000))
    Image.fromarray(RGB).save("linear.png", pnginfo=chunks)
    assert shown(fill("linear.png", f"1{out}"), (55, 55, 55)) == pytest.approx([128] * 3, abs=1)
    # Each of these colours is sRGB's pure red or green.
    Path("p3.heic").write_bytes(heic(RGB, "RGB", color_primaries=12, transfer_characteristics=13))
    Path("p3.avif").write_bytes(imagecodecs.avif_encode(RGB, speed=10, primaries=12, transfer=13))
    for name in ("p3.heic", "p3.avif"):
        assert shown(fill(name, name + out), (234, 51, 35)) == pytest.approx([255, 0, 0], abs=4)
    (exif := Image.Exif())[IFD.Exif] = {Base.ColorSpace: 65535, IFD.Interop: {1: "R03"}}
    Image.fromarray(RGB).save("adobe.jpg", exif=exif.tobytes())
    assert shown(fill("adobe.jpg", f"2{out}"), (144, 255, 60)) == pytest.approx([0, 255, 0], abs=8)


def test_hdr_stays_in_a_png_and_its_loss_is_named(capsys):
    Path("in.heic").write_bytes(
        heic(DEEP, "RGB;16", color_primaries=9, transfer_characteristics=16)
    )
    assert b"cICP\x09\x10\0\1" in Path(fill(fill("in.heic", "a.png"), "b.png")).read_bytes()
    assert not capsys.readouterr().err
    fill("b.png", "c.tif")
    assert "the HDR or video colour space" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["in.tif", "in.gif", "in.png"])
def test_further_frames_are_named(name, capsys):
    Image.fromarray(RGB).save(name, save_all=True, append_images=[Image.fromarray(picture(1))])
    fill(name, "out.png")
    assert "has 2 pages or frames" in capsys.readouterr().err
