"""Small NIfTI files and datasets for the tests."""

import json
import locale
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from nibabel import eulerangles, orientations

from recipes.volumes.data.sources import phantom

OBLIQUE = nibabel.affines.from_matvec(
    eulerangles.euler2mat(0.3, 0.1, -0.2) * (1, 1.5, 2), [9, -4, 3]
)
TINY = {
    "model.window": [16, 16, 16],
    "model.width": 12,
    "model.depth": 3,
    "model.completion_width": 12,
    "model.features": 2,
    "inference.overlap": 0,
    "threads": 1,
}


def save(path, voxels, spacing=(1, 1, 1), axes="RAS", affine=None):
    """Write RAS `voxels` with their axes turned to `axes`, at the same place in the world."""
    if affine is None:
        affine = nibabel.affines.from_matvec(np.diag(spacing).astype(float), [-20, 7, 3])
    turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, ("RAS", axes)))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, affine).as_reoriented(turn).to_filename(Path(path).absolute())
    return Path(path)


def in_ras(image):
    return np.asanyarray(nibabel.as_closest_canonical(image).dataobj)


def small_phantom(number):
    return [voxels[::2, ::2, ::2] for voxels in phantom(number)]


def two_folders(root, count=5, values=(0, 1, 2), **options):
    for number in range(count):
        image, labels = small_phantom(number)
        save(f"{root}/images/case_{number}.nii.gz", image, **options)
        save(f"{root}/labels/case_{number}.nii.gz", np.int16(values)[labels], **options)
    return str(root)


def decathlon(root, training=4, validation=0, labels=("background", "organ", "lesion")):
    two_folders(root, training + validation)
    entries = [
        {"image": f"./images/case_{number}.nii.gz", "label": f"./labels/case_{number}.nii.gz"}
        for number in range(training + validation)
    ]
    manifest = {"labels": dict(enumerate(labels)), "training": entries[:training]}
    manifest |= {"validation": entries[training:]} if validation else {}
    Path(root, "dataset.json").write_text(json.dumps(manifest))
    return str(root)


def nnunet(root, count=5, labels=None):
    """Two modalities: the phantom, and its negative."""
    for number in range(count):
        image, label_map = small_phantom(number)
        save(f"{root}/imagesTr/organ_{number:03d}_0000.nii.gz", image)
        save(f"{root}/imagesTr/organ_{number:03d}_0001.nii.gz", -image, axes="LPS")
        save(f"{root}/labelsTr/organ_{number:03d}.nii.gz", label_map)
    manifest = {"channel_names": {"0": "T1", "1": "T2"}, "file_ending": ".nii.gz"}
    manifest["labels"] = labels or {"background": 0, "organ": 1, "lesion": 2}
    Path(root, "dataset.json").write_text(json.dumps(manifest))
    return str(root)


def convert(nifti, path):
    """Through SimpleITK's own NIfTI reader, so that the geometry owes nothing to our code."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.ReadImage(str(nifti)), str(path))
    return Path(path)


def write_dicom(nifti, folder, uid="1.2.3", shear=0.0, kind="AXIAL"):
    """A CT series whose file names have no suffix, and are in no order. Returns them by slice."""
    image = sitk.Cast(sitk.ReadImage(str(nifti)), sitk.sitkInt16)
    Path(folder).mkdir(parents=True, exist_ok=True)
    current_locale = locale.setlocale(locale.LC_ALL)
    writer, paths = sitk.ImageFileWriter(), []
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    directions = np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()
    for index, number in enumerate(np.random.default_rng(0).permutation(image.GetDepth())):
        plane = image[:, :, index]
        position = np.add(image.TransformIndexToPhysicalPoint((0, 0, index)), [shear * index, 0, 0])
        for tag, values in {"0020|0032": position, "0020|0037": directions}.items():
            plane.SetMetaData(tag, "\\".join(f"{value:.6f}" for value in values))
        plane.SetMetaData("0008|0060", "CT")
        plane.SetMetaData("0008|0008", f"ORIGINAL\\PRIMARY\\{kind}")
        plane.SetMetaData("0020|000e", uid)
        paths.append(Path(folder, f"IM{uid[-1]}{number:04d}"))
        writer.SetFileName(str(paths[-1]))
        writer.Execute(plane)
    locale.setlocale(locale.LC_ALL, current_locale)  # The writer leaves it as ASCII.
    return paths
