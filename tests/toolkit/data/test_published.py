"""Datasets as they are published. A local folder stands in for each repository on the Hub."""

import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from toolkit import UserError
from toolkit.data import ImageShards, open_photo_parts, open_photos, read_rgb
from toolkit.data.published import parse_source

CACHE = Path("cache")
CARD = """---
configs:
- config_name: day
  data_files:
  - {split: train, path: day/train-*}
  - {split: test, path: day/test-*}
- config_name: night
  data_files: night/*.parquet
---
"""


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """`someone/NAME` is served from `hub/NAME` and, once that is gone, from the library's cache."""
    load = datasets.load_dataset_builder

    def from_folder(name, *arguments, **options):
        folder = Path(name.replace("someone/", "hub/"))
        return load(str(folder.absolute()) if folder.exists() else name, *arguments, **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("library-cache").absolute())


def encoded(shade, kind="PNG"):
    Image.new("L", (8, 8), shade).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write(name, *shades):
    """A parquet file, a zip, or a WebDataset shard whose images from shade 7 on are JPEG."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        rows = {"photo": [{"bytes": encoded(shade), "path": None} for shade in shades]}
        table = datasets.Dataset.from_dict(rows, datasets.Features({"photo": datasets.Image()}))
        with path.open("wb") as file:
            table.to_parquet(file)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for shade in shades:
                archive.writestr(f"images/{shade}.png", encoded(shade))
    else:
        with tarfile.open(path, "w") as archive:
            for shade in shades:
                kind = "jpeg" if shade >= 7 else "png"
                parts = {"mask.png": encoded(99), kind: encoded(shade, kind), "txt": b"a caption"}
                for field, content in parts.items():
                    member = tarfile.TarInfo(f"{shade:03d}.{field}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def shades(source):
    photos = open_photos(source, CACHE)
    return [photos[index].rgb()[0, 0, 0] for index in range(len(photos))]


def streamed(source):
    shards = ImageShards(source)
    rows = (row for shard in range(len(shards)) for row in shards.read(shard))
    return [read_rgb(row)[0, 0, 0] if row else None for row in rows]


@pytest.mark.parametrize("kind", ["parquet", "zip", "tar"])
@pytest.mark.parametrize("name", ["someone/set", "hub/set"])
def test_one_split_is_read_from_the_hub_or_a_clone(kind, name):
    write(f"hub/set/data/train.{kind}", 1, 2, 7)
    write(f"hub/set/data/test.{kind}", 3)
    assert (shades(name), shades(f"{name}:test")) == ([1, 2, 7], [3])
    if (kind, name) != ("zip", "hub/set"):
        assert (streamed(name), streamed(f"{name}:test")) == ([1, 2, 7], [3])
    with pytest.raises(UserError, match=r"no files of a split nope; its splits are t\w+, t\w+$"):
        shades(f"{name}:nope")


def test_only_that_split_is_prepared_under_the_cache_and_then_opens_offline():
    write("hub/set/train.parquet", 1, 2)
    write("hub/set/test.parquet", 3)
    assert shades("someone/set:train[:1]+test") == [1, 3]
    shutil.rmtree(CACHE)
    assert shades("someone/set:test") == [3]
    assert [(path.parts[0], path.name) for path in Path().rglob("*.arrow")] == [
        ("cache", "set-test.arrow")
    ]
    shutil.rmtree("hub")
    (prepared,) = CACHE.glob("datasets/*/set")
    prepared.rename(prepared.with_name("someone___set"))  # As it is named for a real repository.
    assert shades("someone/set:test") == [3]
    with pytest.raises(UserError, match="someone/else is not on this disk, and the Hub"):
        shades("someone/else")


@pytest.mark.parametrize("name", ["someone/set", "hub/set"])
def test_a_config_can_be_named(name):
    for number, part in enumerate(["day/train-0", "day/test-0", "night/all"]):
        write(f"hub/set/{part}.parquet", number)
    Path("hub/set/README.md").write_text(CARD)
    Path("hub/set/teaser.png").write_bytes(encoded(9))
    assert [shades(f"{name}:{part}") for part in ("day:", "day:test", "night:train")] == [
        [0],
        [1],
        [2],
    ]
    assert streamed(f"{name}:day:test") == [1]
    with pytest.raises(UserError, match=f"day.*night.*{name}:CONFIG:SPLIT"):
        shades(name)


def test_folders_of_images_are_splits_only_in_a_clone(capsys):
    for shade, split in enumerate(["train", "val"]):
        Path("set", split).mkdir(parents=True)
        Path("set", split, "a.png").write_bytes(encoded(shade))
    assert (shades("set"), shades("set:val")) == ([0, 1], [1])
    Path("set/README.md").write_text("---\nlicense: mit\n---\n")
    assert shades("set") == [0]
    assert "using the split train" in capsys.readouterr().out


def test_words_in_a_photos_name_are_not_splits():
    Path("set").mkdir()
    for shade, name in enumerate(["a.png", "test track.png", "train station.png"]):
        Path("set", name).write_bytes(encoded(shade))
    Path("set/README.md").write_text("---\nlicense: mit\n---\n")
    assert shades("set") == [0, 1, 2]


@pytest.mark.parametrize("name", ["someone/set", "hub/set"])
def test_a_dataset_gives_its_own_parts(name):
    for shade, split in enumerate(["train", "validation", "test"]):
        write(f"hub/set/data/{split}.parquet", shade)
    parts = open_photo_parts(name, ["train", "val", "test"], CACHE)
    assert [photos[0].rgb()[0, 0, 0] for _, photos in parts] == [0, 1, 2]


def test_a_folder_of_shards_stands_for_train_and_a_tar_may_mix_formats():
    write("set [2024]/train.parquet", 1)
    write("set [2024]/test.parquet", 2)
    assert shades("set [2024]") == streamed("set [2024]/tr*.parquet") == [1]
    write("mixed.tar", *range(9))
    assert streamed("mixed.tar") == list(range(9))


@pytest.mark.parametrize("name", ["cut.zip", "cut.tar", "cut.parquet"])
def test_a_cut_archive_is_named(name):
    write(name, 1, 2)
    Path(name).write_bytes(Path(name).read_bytes()[: 520 if "tar" in name else 100])
    with pytest.raises(UserError, match=f"{name} cannot be read as"):
        shades(name)


words = st.from_regex(r"[a-z][a-z0-9_.-]{0,4}", fullmatch=True)


@given(st.none() | words, words, st.sampled_from(["", "[:10%]", "[5:9]+test"]))
def test_a_source_reads_back_as_it_was_written(config, split, rest):
    source = parse_source(":".join(filter(None, ["someone/set", config, split + rest])))
    assert (source.name, source.config, source.split) == ("someone/set", config, split + rest)
