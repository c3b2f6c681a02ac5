"""A run's cases, which are preprocessed once and then read from a cache."""

from collections.abc import Iterator, Sequence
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
from recipes.volumes.data.sources import Pair, Source, open_source, phantom_folder, relative_names
from recipes.volumes.data.targets import MAX_LABELS, Targets
from toolkit import Splits, distributed, files, is_main_process, require, split_data
from toolkit.data import Part, fingerprint_files, hash_groups, hold_out_groups

_CACHE_VERSION = 1
_MAX_CENTRES = 20_000
_FOLDS = 5
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.2, 50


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
    """A map-style dataset of `Case`s, which `split_data` can split."""

    unit = "case"

    def __init__(self, pairs: Sequence[Pair], config: Config, names: Sequence[str] = ()) -> None:
        self.pairs, self._config = pairs, config
        self.names = names or [pair.name for pair in pairs]
        if not names and (config.group_by or len(set(self.names)) < len(pairs)):
            self.names = relative_names(pairs)
        # Every scan is read whole in any case. Equal sizes have them all compared by content.
        self.sizes = np.ones(len(pairs), np.int64)

    @property
    def fingerprint(self) -> str:
        paths = [path for pair in self.pairs for path in pair.files]
        return fingerprint_files(paths, self._config.cache)

    def hashes(self, indices: Sequence[int]) -> np.ndarray:
        """Hash each case's first modality, so that other labels do not make it another case."""
        scans = [stored_files(self.pairs[index].image) for index in indices]
        return hash_groups(scans, self._config.cache)

    def select(self, indices: Sequence[int]) -> "Cases":
        pairs, names = [self.pairs[i] for i in indices], [self.names[i] for i in indices]
        return Cases(pairs, self._config, names)

    def hold_out(self, share: float, *, group_by: str | None) -> tuple["Cases", "Cases"]:
        """Split into (training, validation) by the config's fold, or else by the names' hashes."""
        choose = None if self._config.fold is None else self._fold
        training, validation = hold_out_groups(self.names, group_by, share, _MAX_HELD_OUT, choose)
        return self.select(training), self.select(validation)

    def _fold(self, count: int) -> list[int]:
        require(count >= _FOLDS, f"fold needs at least {_FOLDS} cases or groups, not {count}")
        shuffled = np.random.RandomState(self._config.fold_seed).permutation(count)
        return shuffled[self._config.fold :: _FOLDS].tolist()

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Case:
        pair = self.pairs[index]
        # The file is mapped into memory, so a crop reads only its own part.
        saved = safetensors.torch.load_file(_cached(pair, self._config))
        volume = Volume(saved.pop("image"), saved.pop("background"), saved.pop("start"))
        return Case(pair, volume, **saved)


@dataclass(frozen=True)
class Data:
    """The data of a run."""

    config: Config
    """The settings, with the channels, labels, regions and spacing filled in."""
    training: Cases
    """The training cases. There are none in test mode."""
    validation: Cases
    test: Cases
    splits: Splits[Cases]

    def fill_cache(self) -> None:
        """Preprocess all cases, shared among the processes, so that a bad file fails up front."""

        def fill_shard() -> None:
            pairs = _pairs_in(self.splits)
            shard = pairs[distributed.rank() :: distributed.world_size()]
            for pair in tqdm(shard, "pre-processing", delay=2, disable=not is_main_process()):
                _cached(pair, self.config)

        distributed.on_all_processes(fill_shard)


def open_splits(config: Config) -> Data:
    """Find and split the cases, and check every file's header.

    Training takes the channels, labels and spacing from the data. In test mode they are the
    model's, and the data must fit them.
    """
    sources: list[Source] = []

    def open_parts(name: str, wanted: Sequence[Part]) -> Iterator[tuple[Part, Cases]]:
        source = open_source(name or str(phantom_folder(config.cache)))
        parts = {part: Cases(pairs, config) for part, pairs in source.parts.items()}
        if wanted[0] == "train":
            sources.append(source)
            if config.fold is not None and "train" in parts:
                folds = parts["train"].hold_out(_HELD_OUT_SHARE, group_by=config.group_by)
                parts["train"], parts["val"] = folds
        return ((part, parts[part]) for part in wanted if part in parts)

    splits = split_data(config, open_parts, _HELD_OUT_SHARE)
    (training,), (validation,), (test,) = splits.training, splits.validation, splits.test

    scans = []
    for pair in _pairs_in(splits):
        scans.append(pair.open_scan())
        scans[-1].require_same_grid(Scan.open(pair.label))
    if config.mode == "train":
        (source,) = sources
        labelled = [pair for pairs in source.parts.values() for pair in pairs]
        labels = source.labels or _find_labels(labelled, config)
        spacings = [scan.spacing for scan in scans[: len(training)]]
        median = tuple(np.quantile(spacings, 0.5, axis=0, method="lower").tolist())
        settings = replace(config.preprocessing, spacing=config.preprocessing.spacing or median)
        config = replace(config, channels=scans[0].channels, labels=labels, preprocessing=settings)
        config = replace(config, regions=config.regions or source.regions)
        config.check()
    for scan in scans:
        require_fit(scan, config)
    Targets(config).check()
    training, validation, test = (Cases(one.pairs, config) for one in (training, validation, test))
    return Data(config, training, validation, test, splits)


def _pairs_in(splits: Splits[Cases]) -> list[Pair]:
    parts = (*splits.training, *splits.validation, *splits.test)
    return list(dict.fromkeys(pair for cases in parts for pair in cases.pairs))


def _find_labels(pairs: Sequence[Pair], config: Config) -> dict[str, int]:
    """Find the values in the label maps. The config names them if it has the same values."""
    found = {value for pair in pairs for value in _values_in(pair.label, config.cache)} - {0}
    require(found, f"every label map in {config.data} is empty")
    if config.labels != Config().labels and found == set(config.labels.values()):
        return config.labels
    return {f"label_{value}": value for value in sorted(found)}


def _values_in(label_map: Path, cache: Path) -> list[int]:
    """Return the distinct values of a label map. They are cached."""
    key = files.digest(map(files.version, stored_files(label_map)))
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
    sources = map(files.version, pair.files)
    key = files.digest([_CACHE_VERSION, *sources, config.preprocessing, config.labels])
    path = config.cache / "segmentation" / "cases" / f"{key}.safetensors"
    if not path.exists():
        content = safetensors.torch.save(_prepare(pair, config))
        with files.atomic(path) as partial:
            partial.write_bytes(content)
    return path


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
