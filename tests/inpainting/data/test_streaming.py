import signal
import tarfile
from pathlib import Path

import datasets
import pytest

from recipes import ftr
from recipes.inpainting.data.splits import StreamedPhotos
from tests.harness import Fault, assert_same_weights, metrics, results, run_script
from tests.inpainting.tiny import photo_folder, tiny_config, tiny_file
from toolkit import Clock, UserError


def write_shards(kind, count=3, each=5):
    """One photo is unreadable."""
    photos = sorted(Path(photo_folder("photos", count * each)).iterdir())
    photos[7].write_bytes(b"not a picture")
    Path("shards").mkdir()
    for number in range(count):
        own = photos[number * each : (number + 1) * each]
        if kind == "tar":
            with tarfile.open(f"shards/{number}.tar", "w") as archive:
                for photo in own:
                    archive.add(photo, photo.name)
        else:
            rows = {"picture": [{"bytes": photo.read_bytes(), "path": None} for photo in own]}
            features = datasets.Features({"picture": datasets.Image()})
            datasets.Dataset.from_dict(rows, features).to_parquet(f"shards/{number}.parquet")
    return [photo.read_bytes() for photo in photos]


@pytest.mark.parametrize(("kind", "source"), [("parquet", "shards"), ("tar", "shards/*.tar")])
def test_a_pass_has_every_photo_but_those_held_out(kind, source):
    contents = write_shards(kind)
    streamed = StreamedPhotos(tiny_config(data=source, stream_window=7))
    (held_out,) = streamed.splits.validation
    assert [held_out[0].source, len(held_out)] == [contents[0], 1]
    photos = map(streamed.stream.rows_at(Clock(), seed=0), range(14))
    assert sorted(photo.source for photo in photos) == sorted(contents[1:])


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits_and_two_processes_see_the_same_photos():
    write_shards("parquet")
    flags = ("-c", tiny_file(), "--lama", "--data", "shards", "--stream", "--stream_window", 8)

    def streamed(path, *more, **options):
        return run_script("recipes/ftr.py", *flags, "--steps", 7, "--path", path, *more, **options)

    assert "row 2 of shard 1" in streamed("calm").succeeded().output
    assert streamed("stormy", "--workers", 1, fault=Fault(4)).codes == [-signal.SIGKILL]
    assert "resuming at step 3" in streamed("stormy").succeeded().output
    assert_same_weights("stormy", "calm")
    assert metrics("stormy") == metrics("calm")
    assert results("stormy")[0]["tasks"][0]["name"] == "row 0 of shard 0"

    streamed("shared", fault=Fault(3))
    streamed("shared", processes=2).succeeded()
    losses, expected = ([row["train/gen_l1"] for row in metrics(run)] for run in ("shared", "calm"))
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("data", "message"),
    [("photos", r"needs \.parquet shards"), ("cut.parquet", r"cut\.parquet cannot be streamed")],
)
def test_what_cannot_be_streamed_is_refused(data, message):
    photo_folder("photos", 2)
    Path("cut.parquet").write_text("PAR1")
    with pytest.raises(UserError, match=message):
        ftr.train(tiny_config(data=data, stream=True))


def test_a_stream_skips_copies_of_held_out_photos():
    contents = write_shards("parquet")
    Path("val.png").write_bytes(contents[7])
    streamed = StreamedPhotos(tiny_config(data="shards", val_data="val.png", stream_window=7))
    photos = map(streamed.stream.rows_at(Clock(), seed=0), range(14))
    assert sorted(photo.source for photo in photos) == sorted(contents[:7] + contents[8:])
    (test,) = StreamedPhotos(tiny_config(data="shards", mode="test")).splits.test
    assert test[0].source == contents[0]
