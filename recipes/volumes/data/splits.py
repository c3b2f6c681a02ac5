"""The training and validation split, and the settings that are read from the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recipes.volumes.config import Config
from recipes.volumes.data.cases import Cases, file_version
from recipes.volumes.data.folders import stored_files
from recipes.volumes.data.nifti import Scan
from recipes.volumes.data.phantoms import phantom_folder
from recipes.volumes.data.preprocessing import require_fit
from recipes.volumes.data.sources import Pair, Source, open_source
from recipes.volumes.data.targets import MAX_LABELS, Targets
from toolkit import UserError, files, require

_FOLDS = 5


@dataclass(frozen=True)
class Splits:
    config: Config
    """With the channels, labels, regions and spacing filled in."""
    training: Cases
    """Empty in test mode."""
    validation: Cases

    @property
    def fingerprints(self) -> dict[str, str]:
        return {"data": self.training.fingerprint, "val_data": self.validation.fingerprint}

    def fill_cache(self) -> None:
        self.training.fill_cache()
        self.validation.fill_cache()


def open_splits(config: Config) -> Splits:
    """Find and split the cases, and check every file's header.

    Training takes the channels, labels and spacing from the data. In test mode they are the
    model's, and the data must fit them.
    """
    trains = config.mode == "train"
    try:
        (config.cache / "segmentation").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to the cache_dir {config.cache}: {error.strerror}") from None
    if trains or not config.val_data:
        source = open_source(config.data or str(phantom_folder(config.cache)))
        training, validation = _split(source, config)
    if config.val_data:
        other = open_source(config.val_data)
        validation = other.validation or other.training
    training = training if trains else []

    scans = [_checked_scan(pair) for pair in (*training, *validation)]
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


def _checked_scan(pair: Pair) -> Scan:
    scan = pair.open_scan()
    scan.require_same_grid(Scan.open(pair.label))
    return scan


def _find_labels(pairs: Sequence[Pair], config: Config) -> dict[str, int]:
    """The values in the label maps, under the config's names if it has exactly those values."""
    found = {value for pair in pairs for value in _values_in(pair.label, config.cache)} - {0}
    require(found, f"every label map in {config.data} is empty")
    if config.labels != Config().labels and found == set(config.labels.values()):
        return config.labels
    return {f"label_{value}": value for value in sorted(found)}


def _values_in(label_map: Path, cache: Path) -> list[int]:
    key = files.digest(map(file_version, stored_files(label_map)))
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
