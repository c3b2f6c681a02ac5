import io
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from toolkit import SkipSample, UserError, files
from toolkit.data.images import read_rgb
from toolkit.data.photos import built_in_photos, open_photos

CACHE = Path("cache")
GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
RGB = np.dstack([GREY] * 3)


def write(name, shade=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RGB + shade).save(name, "PNG")


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16", "F"])
def test_any_colour_mode_comes_out_right(mode):
    deep = {"I;16": GREY * np.uint16(257), "F": GREY / np.float32(255)}
    image = Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(GREY).convert(mode)
    image.save("image.tif")
    assert np.array_equal(read_rgb("image.tif"), RGB)


@pytest.mark.parametrize("name", ["turned.png", "turned.tif"])
def test_exif_rotation_is_applied(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(name, exif=exif)
    assert np.array_equal(read_rgb(name), RGB)


def test_truncated_and_oversized_files_are_named(monkeypatch):
    write("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:50])
    with pytest.raises(SkipSample, match=r"cut\.png cannot be read"):
        read_rgb("cut.png")
    monkeypatch.setattr("toolkit.data.images.MAX_PIXELS", 10)
    with pytest.raises(SkipSample, match=r"whole\.png is over the limit"):
        read_rgb("whole.png")


def test_a_tree_is_listed_whole_whatever_its_names():
    for name in ("test_1.JPG", "val/b.png", "a.webp", ".hidden/x.png", "._a.webp", "notes.txt"):
        write(f"photos/{name}")
    Path("photos/val/loop").symlink_to("..")
    assert open_photos("photos", CACHE).names == ["a.webp", "test_1.JPG", "val/b.png"]


@pytest.mark.parametrize(
    "text",
    [
        "p/b c.png\np/a.png",
        '\ufeffMy photos\r\n\r\n"p\\b c.png"\r\n# skipped\r\n  p/a.png,\r\n',
        "lists/p/b c.png\n./lists/p/a.png\n",
    ],
)
def test_a_list_as_people_save_it(text):
    write("lists/p/a.png")
    write("lists/p/b c.png", shade=5)
    Path("lists/all.txt").write_bytes(text.encode())
    photos = open_photos("lists/all.txt", CACHE)
    assert photos.names == ["b c.png", "a.png"]
    assert np.array_equal(photos[0].rgb(), RGB + 5)


def table_of(*shades):
    encoded = []
    for shade in shades:
        Image.fromarray(RGB + shade).save(buffer := io.BytesIO(), "PNG")
        encoded.append({"bytes": buffer.getvalue(), "path": None})
    table = datasets.Dataset.from_dict({"label": list(shades), "picture": encoded})
    return table.cast_column("picture", datasets.Image())


def test_parquet_files():
    Path("shards").mkdir()
    table_of(0, 1).to_parquet("shards/0.parquet")
    table_of(2).to_parquet("shards/1.parquet")
    assert np.array_equal(open_photos("shards", CACHE)[2].rgb(), RGB + 2)


@given(st.sets(st.text(max_size=5), min_size=2), st.floats(0, 0.5))
def test_the_held_out_part_depends_on_the_names_alone(names, share):
    def held_out(ordered):
        training, validation = files.hold_out(ordered, share, most=4)
        assert sorted(training + validation) == list(range(len(ordered)))
        assert training
        return {ordered[index] for index in validation}

    assert held_out(sorted(names)) == held_out(sorted(names, reverse=True)) != set()


def test_validation_gets_a_readable_photo_or_the_run_is_refused():
    for name in "abcd":
        write(f"photos/{name}.png")
    (first_choice,) = open_photos("photos", CACHE).hold_out()[1].names
    Path("photos", first_choice).write_text("broken")
    training, validation = open_photos("photos", CACHE).hold_out()
    assert (len(training), len(validation)) == (2, 2)
    with pytest.raises(UserError, match=f"no usable picture.*{first_choice} is not an image"):
        open_photos(f"photos/{first_choice}", CACHE).require_readable()


def test_the_built_in_photos_need_no_download():
    photos = built_in_photos()
    assert all(min(photos[index].open().size) >= 256 for index in range(len(photos)))
