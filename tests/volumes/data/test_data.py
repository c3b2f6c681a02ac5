"""Finding cases, reading NIfTI as people save it, the cache and the crops."""

import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes.volumes import Config
from recipes.volumes.config import Preprocessing
from recipes.volumes.data.crops import training_crop
from recipes.volumes.data.preprocessing import Volume, preprocess
from recipes.volumes.data.scans import Scan
from recipes.volumes.data.sources import open_source
from recipes.volumes.data.splits import Case, _prepare, open_splits
from tests.volumes.scans import TINY, decathlon, save, small_phantom, two_folders
from toolkit import Draw, UserError, load_config

IMAGE, LABELS = small_phantom(0)


def splits(**values):
    return open_splits(load_config(Config, **TINY | values))


def names(cases):
    return [cases[index].pair.name for index in range(len(cases))]


def crop(config, case, seed):
    return training_crop(config, case, Draw(0, 0, 0, np.random.default_rng(seed)))


def test_a_validation_list_is_used_and_without_one_a_stable_part_is_held_out():
    listed = splits(data=decathlon("listed", training=3, validation=2))
    assert names(listed.validation) == ["case_3", "case_4"]
    plain = splits(data=decathlon("plain", training=10))
    assert len(plain.validation) == 2
    assert not {*names(plain.training)} & {*names(plain.validation)}
    before = plain.splits.fingerprints
    assert splits(data=shutil.move("plain", "moved"), seed=3).splits.fingerprints == before


def test_val_data_gives_its_validation_list_or_else_all_its_cases():
    listed, plain = decathlon("listed", training=3, validation=2), decathlon("plain", training=3)
    assert names(splits(data=plain, val_data=listed).validation) == ["case_3", "case_4"]
    with pytest.raises(UserError, match="no sample is left for training"):
        splits(data=plain, val_data=plain)


def test_a_case_in_two_lists_is_not_trained_on_and_a_labelled_test_list_is_used():
    path = Path(decathlon("data", training=4, validation=2), "dataset.json")
    manifest = json.loads(path.read_text())
    manifest["test"] = [manifest["training"][0], "./imagesTs/unlabelled.nii.gz"]
    manifest["training"] += manifest["validation"][:1]
    path.write_text(json.dumps(manifest))
    data = splits(data="data")
    assert (names(data.training), names(data.test)) == (["case_1", "case_2", "case_3"], ["case_0"])


@pytest.mark.parametrize("layout", ["{split}/{role}", "{role}/{split}"])
def test_split_folders_are_honoured(layout):
    for number, split in enumerate(["train", "val", "test"]):
        for role, voxels in zip(["images", "labels"], small_phantom(number), strict=True):
            save(f"data/{layout.format(split=split, role=role)}/{number}.nii", voxels)
    data = splits(data="data")
    assert [names(part) for part in (data.training, data.validation, data.test)] == [
        ["0"],
        ["1"],
        ["2"],
    ]


def test_swapping_two_label_maps_of_one_size_and_time_changes_the_data():
    for number in range(2):
        save(f"data/images/{number}.nii", IMAGE + number)
        os.utime(save(f"data/labels/{number}.nii", np.roll(LABELS, number)), (0, 0))
    before = splits(data="data")
    fingerprints, classes = before.splits.fingerprints, before.training[0].classes
    for old, new in [("0", "2"), ("1", "0"), ("2", "1")]:
        Path(f"data/labels/{old}.nii").rename(f"data/labels/{new}.nii")
    after = splits(data="data")
    assert after.splits.fingerprints["data"] != fingerprints["data"]
    assert not after.training[0].classes.equal(classes)


def test_folds_are_the_originals():
    expected = np.arange(10)
    np.random.RandomState(12345).shuffle(expected)
    held = splits(data=decathlon("data", training=10), fold=1).validation
    assert names(held) == [f"case_{number}" for number in sorted(expected[1::5])]


def test_labels_channels_and_spacing_come_from_the_data():
    two_folders("data", values=(0, 2, 100), spacing=(1, 2, 3), axes="SAL")
    config = splits(data="data").config
    assert config.labels == {"label_2": 2, "label_100": 100}
    assert (config.channels, config.preprocessing.spacing) == (1, (1, 2, 3))
    assert splits(data=decathlon("named", labels=["air", "rib", "rib"])).config.labels == {
        "rib": 1,
        "rib_2": 2,
    }


@pytest.mark.parametrize(
    ("image", "label"),
    [("img0001.nii.gz", "label0001.nii"), ("A_7_0000.NII.GZ", "a_7.nii"), ("b.nii", "b_seg.nii")],
)
def test_two_folders_are_paired_by_name(image, label):
    save(f"scans/{image}", IMAGE)
    save(f"truth/{label}", LABELS)
    Path("scans", f"._{image}").write_text("left by macOS")
    (pair,) = open_source("scans, truth").parts["train"]
    assert (pair.image.name, pair.label.name) == (image, label)
    assert np.array_equal(Scan.open(pair.image).intensities()[0], IMAGE)


def test_a_manifest_saved_on_windows_reads_the_same():
    path = Path(decathlon("data"), "dataset.json")
    clean = open_source("data")
    manifest = json.loads(path.read_text().replace("/", "\\\\").replace('"image"', '"Image"'))
    manifest["labels"] = {name: int(value) for value, name in manifest["labels"].items()}
    path.write_text(json.dumps(manifest, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert open_source("data") == clean


def shifted(by):
    return nibabel.affines.from_matvec(np.eye(3), np.add([-20, 7, 3], by))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: save(path, LABELS[1:]), "case_0.nii.gz are on different grids: their shapes"),
        (lambda path: save(path, LABELS, affine=shifted(0.5)), "different grids.*0.5 voxels apart"),
        (lambda path: save(path, LABELS, spacing=(1, 1, 1.2)), "case_0.nii.gz are on different"),
        (lambda path: save(path, LABELS * 4), "case_0.nii.gz holds the label value 4"),
        (lambda path: save(path, IMAGE), "case_0.nii.gz is not a label map"),
        (lambda path: save(path, LABELS[0]), "case_0.nii.gz is no volume"),
        (lambda path: path.write_text("not a scan"), "case_0.nii.gz cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-60]), "case_0.nii.gz cannot be read"),
        (lambda path: path.unlink(), "case_0.nii.gz does not exist"),
    ],
)
def test_a_bad_label_map_is_refused_by_name(spoil, message):
    spoil(Path(decathlon("data"), "labels/case_0.nii.gz"))
    with pytest.raises(UserError, match=message):
        splits(data="data").fill_cache()


def test_rounding_noise_and_another_orientation_are_the_same_grid():
    scan = Scan.open(save("image.nii", IMAGE))
    label_map = Scan.open(save("label.nii", np.float32(LABELS), affine=shifted(1e-3), axes="PIL"))
    scan.require_same_grid(label_map)
    assert np.array_equal(label_map.labels(), LABELS)


def test_mistakes_about_the_whole_dataset_are_named():
    two_folders("data")
    with pytest.raises(UserError, match=r"regions.core is \[2, 4\].*values are \[1, 2\]"):
        splits(data="data", regions={"core": [2, 4]})
    with pytest.raises(UserError, match="over the limit"):
        splits(data="data", **{"preprocessing.spacing": [0.001] * 3})
    with pytest.raises(UserError, match="IMAGES,LABELS"):
        splits(data="data/images")
    save("data/images/extra.nii", np.stack([IMAGE] * 2, -1))
    with pytest.raises(UserError, match=r"extra.nii has no partner"):
        splits(data="data")
    save("data/labels/extra.nii", LABELS)
    with pytest.raises(UserError, match=r"extra.nii has 2 channel"):
        splits(data="data")


def test_modalities_are_normalised_apart_even_beyond_float16():
    path = save("scan.nii", np.stack([IMAGE, IMAGE * 1e7], -1)[:, :, :, None])
    image = preprocess(Scan.open(path), Preprocessing()).image
    torch.testing.assert_close(image[0], image[1])
    assert [image.mean(), image.std()] == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("normalise", "empty", "expected"), [("range", -999, [0.5, 1]), ("nonzero", 0, [-1, 1])]
)
def test_empty_borders_are_cropped_and_become_the_padding(normalise, empty, expected):
    voxels = np.full((6, 6, 6), empty, np.float32)
    voxels[2, 3, 1:3], voxels[0, 0, 0] = (50, 700), np.nan
    settings = Preprocessing(None, normalise, (-100, 100), (-1, 1), crop=True)
    volume = preprocess(Scan.open(save("scan.nii", voxels)), settings)
    assert volume.image.flatten().tolist() == pytest.approx(expected)
    assert volume.start.tolist() == [2, 3, 1]
    assert volume.background.item() == (-1 if normalise == "range" else 0)


def test_the_cache_is_reused_until_a_file_or_a_setting_changes(monkeypatch):
    prepared = []
    monkeypatch.setattr(
        "recipes.volumes.data.splits._prepare", lambda *args: prepared.append(1) or _prepare(*args)
    )
    decathlon("data", training=3)
    before = sorted(Path("data").rglob("*"))
    for changes in ({}, {"seed": 1}):
        splits(data="data", **changes).fill_cache()
    assert len(prepared) == 3
    save("data/images/case_0.nii.gz", IMAGE + 1)
    splits(data="data").fill_cache()
    assert len(prepared) == 4
    splits(data="data", **{"preprocessing.crop": True}).fill_cache()
    assert len(prepared) == 7
    assert sorted(Path("data").rglob("*")) == before


def case_of(classes):
    """A case whose image is its labels, on a background of −1."""
    volume = Volume(classes.float(), torch.tensor([-1.0]), torch.zeros(3))
    return Case(None, volume, classes, classes[0].nonzero(), (classes[0] == 0).nonzero())


@given(st.tuples(*[st.integers(2, 30)] * 3), st.integers(0, 999))
def test_a_foreground_crop_holds_its_voxel_and_pads_with_background(shape, seed):
    classes = torch.zeros(1, *shape, dtype=torch.uint8)
    classes[0, *np.random.default_rng(seed).integers(shape)] = 1
    augmentation = {"foreground": 1, "quarter_turn": 0.5, "gain": 0, "offset": 0}
    sample = crop(load_config(Config, **TINY, augmentation=augmentation), case_of(classes), seed)
    assert sample["classes"].sum() == 1
    assert torch.equal(sample["classes"] == 1, sample["image"] == 1)
    assert (sample["image"] >= 0).sum() == np.minimum(shape, 16).prod()


def test_a_warp_moves_image_and_labels_together_and_repeats():
    case = case_of(torch.from_numpy(LABELS > 0)[None].byte())
    settings = {"model.window": [8, 24, 16], "augmentation": {"warp": 1, "gain": 0, "offset": 0}}
    config = load_config(Config, **settings)
    first, again, other = (crop(config, case, seed) for seed in (0, 0, 1))
    assert torch.equal(first["classes"] == 1, first["image"] > 0.5)
    assert torch.equal(first["image"], again["image"])
    assert not torch.equal(first["image"], other["image"])

    # With no room to turn, zoom or move, it is the plain crop.
    still = {"warp_degrees": 0, "warp_zoom": 0, "warp_voxels": 0, "flip": 0}
    settings["augmentation"] |= still
    warped = crop(load_config(Config, **settings), case, 0)
    plain = crop(load_config(Config, **settings, **{"augmentation.warp": 0}), case, 0)
    torch.testing.assert_close(warped["image"], plain["image"])
