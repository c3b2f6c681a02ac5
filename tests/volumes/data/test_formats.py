"""NRRD, MetaImage and DICOM land where NIfTI does, and damaged files are refused by name."""

import gzip
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from recipes.volumes import save_image
from recipes.volumes.data.scans import Scan
from tests.volumes.scans import OBLIQUE, convert, save, write_dicom
from toolkit import UserError

VOXELS = np.random.default_rng(0).integers(-1000, 2000, (6, 7, 8)).astype(np.int16)


def oblique_nifti():
    return save("scan.nii", VOXELS, affine=OBLIQUE, axes="SLA")


def assert_same_scan(path, nifti):
    scan, expected = Scan.open(Path(path)), Scan.open(nifti)
    scan.require_same_grid(expected)
    assert scan.spacing == pytest.approx(expected.spacing, rel=1e-4)
    assert np.array_equal(scan.intensities(), expected.intensities())


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
def test_an_oblique_flipped_scan_reads_as_its_nifti(name):
    assert_same_scan(convert(oblique_nifti(), name), Path("scan.nii"))


@pytest.mark.parametrize("name", ["b.nrrd", "B.NRRD", "b.mha", "B.MHA"])
def test_modalities_survive_writing_and_reading(name):
    path = save("scan.nii", np.stack([VOXELS, -VOXELS], -1), affine=OBLIQUE, axes="SLA")
    save_image(nibabel.load(path), name)
    assert_same_scan(name, path)
    assert {path.name for path in Path().iterdir()} == {"scan.nii", name}


def test_a_dicom_series_is_ordered_by_position_and_named_by_any_file():
    slices = write_dicom(oblique_nifti(), "series")
    assert_same_scan("series", Path("scan.nii"))
    write_dicom(save("other.nii", VOXELS), "series", uid="1.2.4")
    assert_same_scan(slices[2], Path("scan.nii"))
    with pytest.raises(UserError, match="several DICOM series; name a file of one of the 2"):
        Scan.open(Path("series"))


def test_a_localiser_and_a_repeated_slice_are_left_out_by_name(capsys):
    slices = write_dicom(oblique_nifti(), "series")
    Path("series/copy").write_bytes(slices[3].read_bytes())
    scout = write_dicom(save("scout.nii", VOXELS[:4]), "scout", kind="LOCALIZER")[0]
    scout.rename("series/scout")
    assert_same_scan("series", Path("scan.nii"))
    assert "localisers or repeated slices: 2 (copy, scout)" in capsys.readouterr().err
    other = save("echo.nii", -VOXELS, affine=OBLIQUE, axes="SLA")
    write_dicom(other, "echo")[3].rename("series/copy")
    with pytest.raises(UserError, match="and copy are different images of one slice"):
        Scan.open(Path("series"))


def test_a_mosaic_is_refused():
    write_dicom(oblique_nifti(), "series", kind="MOSAIC")
    with pytest.raises(UserError, match=r"Siemens mosaic.*dcm2niix"):
        Scan.open(Path("series"))


def test_a_gantry_tilt_is_kept():
    write_dicom(save("scan.nii", VOXELS, affine=np.eye(4)), "series", shear=0.5)
    affine = Scan.open(Path("series")).nifti.affine
    assert affine[:3, 2] == pytest.approx([-0.5, 0, 1])


def test_a_missing_or_cut_dicom_slice_is_refused():
    slices = write_dicom(oblique_nifti(), "series")
    content = slices[3].read_bytes()
    slices[3].unlink()
    with pytest.raises(UserError, match=r"slices of series lie .* not evenly"):
        Scan.open(Path("series"))
    slices[3].write_bytes(content[:-20])
    with pytest.raises(UserError, match="series"):
        Scan.open(Path("series")).intensities()


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_a_cut_file_is_refused(name, compressed):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), name, compressed)
    Path(name).write_bytes(Path(name).read_bytes()[:-200])
    with pytest.raises(UserError, match=f"{name} cannot be read"):
        Scan.open(Path(name)).intensities()


@pytest.mark.parametrize(("name", "pack"), [("a.nii", bytes), ("a.nii.gz", gzip.compress)])
def test_a_cut_nifti_is_refused_before_its_voxels_are_allocated(name, pack):
    header = nibabel.Nifti1Header()
    header.set_data_shape((1000, 1000, 1000))
    header.set_data_dtype(np.float64)
    header.set_data_offset(352)
    Path(name).write_bytes(pack(header.binaryblock + bytes(5000)))
    with pytest.raises(UserError, match=rf"{name} cannot be read: .*cut short.*1000, 1000, 1000"):
        Scan.open(Path(name))


def test_gzip_in_several_members_is_not_taken_for_a_cut_file():
    content = oblique_nifti().read_bytes()
    Path("a.nii.gz").write_bytes(gzip.compress(content[:400]) + gzip.compress(content[400:]))
    assert_same_scan("a.nii.gz", Path("scan.nii"))


@pytest.mark.filterwarnings("ignore")
@given(st.dictionaries(st.integers(0, 351), st.integers(0, 255), max_size=12), st.integers(0, 1100))
def test_any_damage_to_a_nifti_gives_a_scan_or_a_message(changes, kept):
    content = bytearray(nibabel.Nifti1Image(VOXELS, np.eye(4)).to_bytes())
    for place, value in changes.items():
        content[place] = value
    Path("a.nii").write_bytes(content[: max(kept, 1100 * (kept % 2))])
    with suppress(UserError):
        scan = Scan.open(Path("a.nii"))
        assert scan.intensities().shape == (scan.channels, *scan.shape)
