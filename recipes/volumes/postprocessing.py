"""What is done with a label map: keeping the largest components, and measuring volumes."""

import numpy as np
import skimage.measure

from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.targets import Targets


def keep_largest_components(labels: np.ndarray, targets: Targets) -> np.ndarray:
    """Keep each structure's largest part, of voxels that share a face, an edge or a corner.

    A voxel that leaves a region stays in its other regions, if some label value stands for that:
    a stray piece of tumour core becomes plain tumour, and not a hole in it.
    """
    labels = labels.copy()
    structures = sorted(targets.structures.values(), key=len, reverse=True)
    memberships = {
        value: {structure for structure in structures if value in structure}
        for value in targets.values.tolist()
    }
    for structure in structures:
        components, count = skimage.measure.label(np.isin(labels, structure), return_num=True)
        if count < 2:
            continue
        largest = np.bincount(components[components > 0]).argmax()
        is_stray = (components > 0) & (components != largest)
        for value in structure:
            remaining = memberships[value] - {structure}
            fitting = [other for other in memberships if memberships[other] <= remaining]
            replacement = max(fitting, key=lambda other: len(memberships[other]))
            labels[is_stray & (labels == value)] = replacement
    return labels


def millilitres(label_map: Scan, targets: Targets) -> dict[str, float]:
    """Each structure's volume, by name."""
    values, counts = np.unique_counts(label_map.labels())
    voxel = abs(np.linalg.det(label_map.affine_mm)) / 1000
    return {
        name: float(counts[np.isin(values, structure)].sum() * voxel)
        for name, structure in targets.structures.items()
    }
