"""Labelled cases, pre-processed once and then read from a cache on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from recipes.volumes.config import Config
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.preprocessing import Volume, grid_for, preprocess
from recipes.volumes.data.sources import Pair
from recipes.volumes.data.targets import Targets
from toolkit import UserError, distributed, files, is_main_process

_CACHE_VERSION = 1
_MAX_CENTRES = 20_000


@dataclass(frozen=True)
class Case:
    """A preprocessed scan with its labels."""

    pair: Pair
    volume: Volume
    classes: Tensor
    """uint8 `[1, x, y, z]`: each voxel's index into `Targets.values`."""
    labelled: Tensor
    """`[count, 3]`: a uniform sample of the labelled voxels, to centre crops on."""
    unlabelled: Tensor
    """The same for background voxels, leaving out empty space."""


class Cases:
    """A map-style dataset of `Case`s. `fingerprint` identifies its files, for resuming."""

    def __init__(self, pairs: Sequence[Pair], config: Config) -> None:
        self._pairs, self._config = pairs, config
        self.fingerprint = files.digest(
            (path.name, path.stat().st_size) for pair in pairs for path in pair.files
        )

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Case:
        pair = self._pairs[index]
        # Mapped into memory, so a crop reads only its own part of the file.
        saved = safetensors.torch.load_file(self._cached(pair))
        volume = Volume(saved.pop("image"), saved.pop("background"), saved.pop("start"))
        return Case(pair, volume, **saved)

    def fill_cache(self) -> None:
        """Preprocess all cases, split over the processes, so that a bad file fails up front."""

        def fill_shard() -> None:
            shard = self._pairs[distributed.rank() :: distributed.world_size()]
            for pair in tqdm(shard, "pre-processing", delay=2, disable=not is_main_process()):
                self._cached(pair)

        distributed.on_all_processes(fill_shard)

    def _cached(self, pair: Pair) -> Path:
        config = self._config
        sources = map(file_version, pair.files)
        key = files.digest([_CACHE_VERSION, *sources, config.preprocessing, config.labels])
        path = config.cache / "segmentation" / "cases" / f"{key}.safetensors"
        if not path.exists():
            content = safetensors.torch.save(_prepare(pair, config))
            with files.atomic(path) as partial:
                partial.write_bytes(content)
        return path


def file_version(path: Path) -> tuple[Path, int, int]:
    """A cache key that changes when the file does."""
    return path.resolve(), path.stat().st_size, path.stat().st_mtime_ns


def _prepare(pair: Pair, config: Config) -> dict[str, Tensor]:
    scan = pair.open_scan()
    volume = preprocess(scan, config.preprocessing)
    classes = _classes(Scan.open(pair.label), Targets(config))
    classes = grid_for(scan, config.preprocessing).resample(classes[None])[:, *volume.box]
    occupied = (volume.image != volume.background.view(-1, 1, 1, 1)).any(0)
    return {
        **vars(volume),
        "classes": classes.contiguous(),
        "labelled": _centres(classes[0] > 0),
        "unlabelled": _centres((classes[0] == 0) & occupied),
    }


def _classes(label_map: Scan, targets: Targets) -> Tensor:
    labels = label_map.labels()
    if unknown := np.setdiff1d(labels, targets.values).tolist():
        raise UserError(
            f"{label_map.name} holds the label value {unknown[0]}, "
            f"but the known ones are {targets.values.tolist()}"
        )
    return torch.from_numpy(targets.values.searchsorted(labels).astype(np.uint8))


def _centres(mask: Tensor) -> Tensor:
    flat = np.flatnonzero(mask.numpy())
    chosen = np.random.default_rng(0).choice(flat, min(len(flat), _MAX_CENTRES), replace=False)
    return torch.from_numpy(np.stack(np.unravel_index(chosen, mask.shape), 1)).int()
