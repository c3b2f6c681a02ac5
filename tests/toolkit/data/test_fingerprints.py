import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from toolkit import UserError, fingerprint
from toolkit.data import hashes


class Augmenting:
    def __init__(self, value):
        self.value = value

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.rand(2) + self.value, Image.new("L", (2, 2), index % 9), object()


@pytest.mark.parametrize(
    "make",
    [
        Augmenting,
        lambda value: torch.arange(2000).bfloat16() * value,
        lambda value: np.r_[np.zeros(2000), value, np.zeros(2000)],
        lambda value: [f"text {value}"],
        lambda value: f"owner/name-{value}",
        lambda value: datasets.Dataset.from_dict({"x": [0, value]}),
        lambda value: datasets.DatasetDict(train=datasets.Dataset.from_dict({"x": [value]})),
        lambda value: datasets.Dataset.from_dict({"x": [0, value]}).to_iterable_dataset(),
    ],
)
def test_it_follows_the_content(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_a_folder_may_move_but_not_change():
    Path("a/cats").mkdir(parents=True)
    Path("a/cats/1.jpg").write_text("cat")
    shutil.copytree("a", "b")
    Path("b/.DS_Store").touch()
    assert fingerprint("a") == fingerprint(Path("b"))
    Path("b/cats/1.jpg").write_text("dog")
    assert fingerprint("a") != fingerprint("b")
    with pytest.raises(UserError, match="c does not exist"):
        fingerprint(Path("c"))


def test_every_byte_counts_and_a_second_launch_reads_none(monkeypatch):
    monkeypatch.setattr(hashes, "_SETTLED_NANOSECONDS", -(10**9))
    Path("data").mkdir()
    for number in range(100):
        Path(f"data/{number}").write_bytes(bytes(200_000 if number == 1 else 1))
    before = fingerprint("data")
    hashes._hash_file.cache_clear()
    assert (fingerprint("data"), hashes._hash_file.cache_info().misses) == (before, 0)
    Path("data/1").write_bytes(bytes(100_000) + b"!" + bytes(99_999))
    assert fingerprint("data") != before


@pytest.mark.parametrize(
    ("count", "size", "read"), [(100_001, 1, 1000), (17, 1 << 30, 4), (2, 1 << 40, 1)]
)
def test_past_the_limits_a_sample_of_files_is_read(count, size, read):
    assert len(hashes.indices_to_hash(np.full(count, size))) == read
