"""Generated scans for the demo: a bright organ that holds a dark lesion, among look-alikes."""

from pathlib import Path

import nibabel
import numpy as np

from toolkit import files
from toolkit.data import rng_for

_TRAINING, _VALIDATION = 24, 6


def phantom(number: int) -> tuple[np.ndarray, np.ndarray]:
    """An image and its labels, in 1 mm voxels."""
    rng = rng_for(0, "phantom", number)
    shape = rng.integers(30, 45, 3)
    points = np.moveaxis(np.indices(shape.tolist()), 0, -1)

    def ellipsoid(centre: np.ndarray, radii: np.ndarray | float) -> np.ndarray:
        return np.linalg.norm((points - centre) / radii, axis=-1) < 1

    centre, radii = shape * rng.uniform(0.35, 0.65, 3), rng.uniform(8, 12, 3)
    organ = ellipsoid(centre, radii)
    lesion = organ & ellipsoid(centre + radii * rng.uniform(-0.3, 0.3, 3), rng.uniform(3, 5, 3))
    image = 1 + 0.01 * (points - centre) @ rng.normal(size=3)
    for brightness in rng.choice([0.3, 2.0], 6):
        image[ellipsoid(shape * rng.random(3), rng.uniform(2, 3.5))] = brightness
    image[organ], image[lesion] = 2.0, 0.3
    image = (image + rng.normal(0, 0.3, shape)) * rng.uniform(50, 500)
    return image.astype(np.float32), organ.astype(np.uint8) + lesion


def phantom_folder(cache: Path) -> Path:
    """A Decathlon folder of phantoms, written on first use."""
    folder = cache / "segmentation" / "phantoms"
    if (folder / "dataset.json").is_file():
        return folder
    entries = []
    for number in range(_TRAINING + _VALIDATION):
        entry = {role: f"{role}s/phantom_{number:02d}.nii" for role in ("image", "label")}
        for name, voxels in zip(entry.values(), phantom(number), strict=True):
            with files.atomic(folder / name, durable=False) as partial:
                nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), partial.absolute())
        entries.append(entry)
    manifest = {
        "labels": {"0": "background", "1": "organ", "2": "lesion"},
        "training": entries[:_TRAINING],
        "validation": entries[_TRAINING:],
    }
    files.write_json(folder / "dataset.json", manifest)
    return folder
