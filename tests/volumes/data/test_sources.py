"""nnU-Net folders, folders of other formats, and manifests of any content."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipes.volumes import Config
from recipes.volumes.data.sources import open_source
from recipes.volumes.data.splits import open_splits
from tests.volumes.scans import TINY, convert, nnunet, save, small_phantom, two_folders, write_dicom
from toolkit import UserError, load_config

IMAGE, LABELS = small_phantom(0)


def splits(data):
    return open_splits(load_config(Config, **TINY, data=data))


def test_an_nnunet_folder_gives_its_modalities_and_names():
    data = splits(nnunet("set"))
    assert (data.config.channels, data.config.labels) == (2, {"organ": 1, "lesion": 2})
    assert (len(data.training), len(data.validation), data.config.regions) == (4, 1, {})
    case = data.training[0]
    assert case.pair.name == case.pair.label.name.removesuffix(".nii.gz")
    torch.testing.assert_close(case.volume.image[1], -case.volume.image[0])
    assert (
        open_source("set/imagesTr,set/labelsTr").parts["train"] == open_source("set").parts["train"]
    )


def test_nnunets_regions_are_read():
    config = splits(nnunet("set", 2, {"background": 0, "whole": [1, 2], "core": 2})).config
    assert config.regions == {"whole": (1, 2), "core": (2,)}
    assert config.labels == {"label_1": 1, "core": 2}


def test_a_case_that_lacks_a_modality_is_named():
    nnunet("set", 2)
    second = Path("set/imagesTr/organ_001_0001.nii.gz")
    third = second.rename("set/imagesTr/organ_001_0002.nii.gz")
    with pytest.raises(UserError, match=r"organ_001_0000.nii.gz must count up .* \[0, 2\]"):
        splits("set")
    third.unlink()
    with pytest.raises(UserError, match=r"names 2 channel.*organ_001_0000 has 1 file"):
        splits("set")
    save(second, IMAGE[1:])
    with pytest.raises(UserError, match=r"organ_001_0001.nii.gz are on different grids"):
        splits("set")


def test_four_digits_that_number_cases_are_no_modalities():
    for name in ("img_0000", "img_0001"):
        save(f"images/{name}.nii", IMAGE)
        save(f"labels/{name}.nii", LABELS)
    assert [pair.name for pair in open_source("images,labels").parts["train"]] == [
        "img_0000",
        "img_0001",
    ]


def test_dicom_and_nrrd_train_as_their_nifti():
    for offset, name in enumerate("ab"):
        write_dicom(
            save(f"nifti/images/{name}.nii", np.int16(IMAGE + offset)), f"other/images/{name}"
        )
        convert(save(f"nifti/labels/{name}.nii", LABELS), f"other/labels/{name}.nhdr")
    case, expected = splits("other").training[0], splits("nifti").training[0]
    torch.testing.assert_close(case.volume.image, expected.volume.image)
    assert torch.equal(case.classes, expected.classes)


def test_other_files_beside_nifti_change_nothing_and_are_named(capsys):
    before = splits(two_folders("~old scans", 2)).splits.fingerprints
    convert("~old scans/images/case_0.nii.gz", "~old scans/images/case_0.nrrd")
    Path("~old scans/labels/case_2.img").touch()
    assert splits("~old scans").splits.fingerprints == before
    warnings = capsys.readouterr().err
    assert "beside NIfTI files: 1 (case_0.nrrd)" in warnings
    assert "not scans: 1 (case_2.img)" in warnings


WORDS = st.sampled_from(["image", "images", "label", "0", "1", "²", "9" * 5000, "a.nii", "", "\0"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)
KEYS = st.sampled_from(["training", "validation", "labels", "dataset", "channel_names"])


@given(st.dictionaries(KEYS, VALUES), st.booleans())
def test_any_manifest_gives_cases_or_a_message(manifest, has_cases):
    cases = {"training": [{"image": "a.nii", "label": "b.nii"}]} if has_cases else {}
    Path("dataset.json").write_text(json.dumps(manifest | cases))
    with suppress(UserError):
        source = open_source("dataset.json")
        assert any(source.parts.values())
        assert all(0 < value <= 65535 for value in source.labels.values())


@pytest.mark.parametrize(
    ("stated", "labels"),
    [
        ({"background": 0, "11": 1, "12": 2}, {"11": 1, "12": 2}),
        ({"0": 0, "2": 1, "1": 2}, {"2": 1, "1": 2}),
        ({"0": "0", "11": "1", "12": "2"}, {"11": 1, "12": 2}),
    ],
)
def test_nnunet_labels_may_be_named_by_numbers(stated, labels):
    assert open_source(nnunet("set", count=1, labels=stated)).labels == labels
