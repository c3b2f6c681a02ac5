"""Small NIfTI files and datasets for the tests."""

import json
from pathlib import Path

import nibabel
import numpy as np
from nibabel import orientations

from recipes.volumes.data.phantoms import phantom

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
    nibabel.Nifti1Image(voxels, affine).as_reoriented(turn).to_filename(path)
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
