"""The training and validation cases, which are preprocessed once and then read from a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from recipes.volumes.config import Config
from recipes.volumes.data.preprocessing import Volume, grid_for, preprocess, require_fit
from recipes.volumes.data.scans import Scan, stored_files
from recipes.volumes.data.sources import Pair, Source, open_source, phantom_folder
from recipes.volumes.data.targets import MAX_LABELS, Targets
from toolkit import distributed, files, is_main_process, require

_CACHE_VERSION = 1
_MAX_CENTRES = 20_000
_FOLDS = 5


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
    """`[count, 3]`: a sample of the background voxels that are not empty space."""


class Cases:
    """A map-style dataset of `Case`s. `fingerprint` identifies its files, for resuming."""

    def __init__(self, pairs: Sequence[Pair], config: Config) -> None:
        self.pairs, self._config = pairs, config
        self.fingerprint = files.digest(
            (path.name, path.stat().st_size) for pair in pairs for path in pair.files
        )

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Case:
        pair = self.pairs[index]
        # The file is mapped into memory, so a crop reads only its own part.
        saved = safetensors.torch.load_file(_cached(pair, self._config))
        volume = Volume(saved.pop("image"), saved.pop("background"), saved.pop("start"))
        return Case(pair, volume, **saved)


@dataclass(frozen=True)
class Splits:
    """The data of a run."""

    config: Config
    """The settings, with the channels, labels, regions and spacing filled in."""
    training: Cases
    """The training cases. There are none in test mode."""
    validation: Cases

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"data": self.training.fingerprint, "val_data": self.validation.fingerprint}

    def fill_cache(self) -> None:
        """Preprocess all cases, shared among the processes, so that a bad file fails up front."""

        def fill_shard() -> None:
            pairs = [*self.training.pairs, *self.validation.pairs]
            shard = pairs[distributed.rank() :: distributed.world_size()]
            for pair in tqdm(shard, "pre-processing", delay=2, disable=not is_main_process()):
                _cached(pair, self.config)

        distributed.on_all_processes(fill_shard)


def open_splits(config: Config) -> Splits:
    """Find and split the cases, and check every file's header.

    Training takes the channels, labels and spacing from the data. In test mode they are the
    model's, and the data must fit them.
    """
    trains = config.mode == "train"
    if trains or not config.val_data:
        source = open_source(config.data or str(phantom_folder(config.cache)))
        training, validation = _split(source, config)
    if config.val_data:
        other = open_source(config.val_data)
        validation = other.validation or other.training
    training = training if trains else []

    scans = []
    for pair in (*training, *validation):
        scans.append(pair.open_scan())
        scans[-1].require_same_grid(Scan.open(pair.label))
    if trains:
        require(training, f"{config.data} lists no cases under `training`")
        labels = source.labels or _find_labels([*source.training, *source.validation], config)
        spacings = [scan.spacing for scan in scans[: len(training)]]
        median = tuple(np.quantile(spacings, 0.5, axis=0, method="lower").tolist())
        settings = replace(config.preprocessing, spacing=config.preprocessing.spacing or median)
        config = replace(config, channels=scans[0].channels, labels=labels, preprocessing=settings)
        config = replace(config, regions=config.regions or source.regions)
        config.check()
    for scan in scans:
        require_fit(scan, config)
    Targets(config).check()
    return Splits(config, Cases(training, config), Cases(validation, config))


def _split(source: Source, config: Config) -> tuple[list[Pair], list[Pair]]:
    """Return the training and validation cases: by fold, as the source lists them, or by hash."""
    pairs = source.training
    if config.fold is not None:
        require(len(pairs) >= _FOLDS, f"fold needs at least {_FOLDS} cases, not {len(pairs)}")
        shuffled = np.random.RandomState(config.fold_seed).permutation(len(pairs))
        held = set(shuffled[config.fold :: _FOLDS].tolist())
    elif source.validation or config.val_data:
        return pairs, source.validation
    else:
        held = set(files.hold_out([pair.name for pair in pairs], share=0.2, most=50)[1])
    kept = [pair for index, pair in enumerate(pairs) if index not in held]
    return kept, [pairs[index] for index in sorted(held)]


def _find_labels(pairs: Sequence[Pair], config: Config) -> dict[str, int]:
    """Find the values in the label maps. The config names them if it has the same values."""
    found = {value for pair in pairs for value in _values_in(pair.label, config.cache)} - {0}
    require(found, f"every label map in {config.data} is empty")
    if config.labels != Config().labels and found == set(config.labels.values()):
        return config.labels
    return {f"label_{value}": value for value in sorted(found)}


def _values_in(label_map: Path, cache: Path) -> list[int]:
    """Return the distinct values of a label map. They are cached."""
    key = files.digest(map(_file_version, stored_files(label_map)))
    path = cache / "segmentation" / "values" / f"{key}.json"
    if not path.exists():
        files.write_json(path, np.unique(Scan.open(label_map).labels()).tolist())
    values = files.read_json(path)
    require(
        len(values) <= MAX_LABELS + 1,
        f"{label_map} holds {len(values)} different values, over the limit of {MAX_LABELS} "
        "labels. Is it an image?",
    )
    return values


def _cached(pair: Pair, config: Config) -> Path:
    """Return the file that holds a preprocessed case, and write it if it is missing."""
    sources = map(_file_version, pair.files)
    key = files.digest([_CACHE_VERSION, *sources, config.preprocessing, config.labels])
    path = config.cache / "segmentation" / "cases" / f"{key}.safetensors"
    if not path.exists():
        content = safetensors.torch.save(_prepare(pair, config))
        with files.atomic(path) as partial:
            partial.write_bytes(content)
    return path


def _file_version(path: Path) -> tuple[Path, int, int]:
    """Return a cache key that changes when the file does."""
    return path.resolve(), path.stat().st_size, path.stat().st_mtime_ns


def _prepare(pair: Pair, config: Config) -> dict[str, Tensor]:
    scan = pair.open_scan()
    volume = preprocess(scan, config.preprocessing)
    classes = Targets(config).classes_of(Scan.open(pair.label))
    classes = grid_for(scan, config.preprocessing).resample(classes[None])[:, *volume.box]
    occupied = (volume.image != volume.background.view(-1, 1, 1, 1)).any(0)
    return {
        **vars(volume),
        "classes": classes.contiguous(),
        "labelled": _centres(classes[0] > 0),
        "unlabelled": _centres((classes[0] == 0) & occupied),
    }


def _centres(mask: Tensor) -> Tensor:
    flat = np.flatnonzero(mask.numpy())
    chosen = np.random.default_rng(0).choice(flat, min(len(flat), _MAX_CENTRES), replace=False)
    return torch.from_numpy(np.stack(np.unravel_index(chosen, mask.shape), 1)).int()
