"""Labelled cases, pre-processed once and then read from a cache on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from recipes.volumes.config import Config
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.preprocessing import Volume, grid_for, preprocess
from recipes.volumes.data.sources import Pair
from recipes.volumes.targets import Targets
from toolkit import UserError, distributed, files, is_main_process

_CACHE_VERSION = 1
_MAX_CENTRES = 20_000


@dataclass(frozen=True)
class Case:
    pair: Pair
    volume: Volume
    classes: Tensor
    """uint8 `[1, x, y, z]`: each voxel's index into `Targets.values`."""
    labelled: Tensor
    """`[count, 3]`: an even sample of the labelled voxels, to centre crops on."""
    unlabelled: Tensor
    """Likewise, of the other voxels that are not empty space."""

    @property
    def name(self) -> str:
        return self.pair.name


class Cases:
    """Indexable `Case`s, read through a `datasets.Dataset` of paths."""

    def __init__(self, pairs: Sequence[Pair], config: Config) -> None:
        self._config = config
        self._table = datasets.Dataset.from_dict(
            {role: [str(getattr(pair, role)) for pair in pairs] for role in ("image", "label")}
        )
        self.fingerprint = files.digest(
            (path.name, path.stat().st_size) for pair in pairs for path in (pair.image, pair.label)
        )

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Case:
        pair = self._pair(index)
        # Mapped into memory, so a crop reads only its own part of the file.
        saved = safetensors.torch.load_file(self._cached(pair))
        volume = Volume(saved.pop("image"), saved.pop("background"), saved.pop("start"))
        return Case(pair, volume, **saved)

    def fill_cache(self) -> None:
        """Share the work among the processes, and meet any bad file before training starts."""

        def fill_own() -> None:
            own = range(distributed.rank(), len(self), distributed.world_size())
            for index in tqdm(own, "pre-processing", delay=2, disable=not is_main_process()):
                self._cached(self._pair(index))

        distributed.on_all_processes(fill_own)

    def _pair(self, index: int) -> Pair:
        return Pair(**{role: Path(path) for role, path in self._table[index].items()})

    def _cached(self, pair: Pair) -> Path:
        config = self._config
        sources = map(identity, (pair.image, pair.label))
        key = files.digest([_CACHE_VERSION, *sources, config.preprocessing, config.labels])
        path = config.cache / "segmentation" / "cases" / f"{key}.safetensors"
        if not path.exists():
            content = safetensors.torch.save(_prepare(pair, config))
            with files.atomic(path) as partial:
                partial.write_bytes(content)
        return path


def identity(path: Path) -> tuple[Path, int, int]:
    """Changes when the file does."""
    return path.resolve(), path.stat().st_size, path.stat().st_mtime_ns


def _prepare(pair: Pair, config: Config) -> dict[str, Tensor]:
    scan = Scan.open(pair.image)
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
