"""Recorded episodes as a `datasets` dataset with one row per step, and their playback."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from recipes.rl.collector import Collector
from recipes.rl.config import Config
from recipes.rl.envs.sampler import Outcome
from recipes.rl.episodes import Episode
from recipes.rl.spaces import MASK, Observation, Spaces
from toolkit import UserError, files, require

MAX_BYTES = 4 << 30


def as_dataset(episodes: Iterable[Episode], spaces: Spaces) -> datasets.Dataset:
    """Columns: `episode`, `action`, and each input as text or as a flat list."""
    columns: dict[str, list[Any]] = {"episode": [], "action": []}
    size = 0
    for number, episode in enumerate(episodes):
        for observation, action in zip(episode.observations, episode.actions, strict=True):
            taken = spaces.for_env(action)
            row = {"episode": number, "action": np.ravel(taken) if spaces.is_continuous else taken}
            for name, value in observation.items():
                row[name] = value if isinstance(value, str) else value.ravel()
            for name, value in row.items():
                columns.setdefault(name, []).append(value)
                size += getattr(value, "nbytes", 0)
        require(size <= MAX_BYTES, f"{number + 1} episodes pass the limit of {MAX_BYTES >> 30} GiB")
    return datasets.Dataset.from_dict(columns)


@dataclass
class Demonstrations:
    """All recorded steps, in memory."""

    observations: dict[str, Any]
    labels: np.ndarray
    bounds: np.ndarray
    """The row where each episode begins, and then the number of rows."""
    fingerprint: str

    @classmethod
    def load(cls, folder: Path, spaces: Spaces) -> "Demonstrations":
        rows = _open(folder)
        wanted = {name: (one.shape, one.dtype) for name, one in spaces.inputs.items()}
        wanted |= {MASK: ([spaces.actions], bool)} if spaces.masked else {}
        for name in ("episode", "action", *wanted):
            require(
                name in rows.column_names,
                f"{folder} has no column `{name}`, only {rows.column_names}; record it with the "
                "same environment and settings",
            )
        observations = {
            name: list(map(str, rows[name][:]))
            if name != MASK and spaces.inputs[name].kind == "text"
            else _column(rows, name, *form, folder)
            for name, form in wanted.items()
        }
        if spaces.is_continuous:
            labels = _column(rows, "action", [spaces.actions], np.float32, folder)
        else:
            actions = _column(rows, "action", [1], np.float32, folder) - spaces.first_action
            labels = (actions == np.arange(spaces.actions)).astype(np.float32)
            require(
                labels.any(1).all(), f"{folder} holds actions beyond the {spaces.actions} in use"
            )
        episodes = np.array(rows["episode"][:])
        bounds = np.flatnonzero(np.r_[True, episodes[1:] != episodes[:-1], True])
        names = files.list_files(folder, [".arrow"])
        sizes = files.digest((name, (folder / name).stat().st_size) for name in names)
        return cls(observations, labels, bounds, sizes)

    def collector(self, config: Config) -> Collector:
        """Demonstrations are imitated as an environment whose expert always acts."""
        cloning = dataclasses.replace(
            config,
            losses={"imitation": config.losses["demonstrations"]},
            teacher_forcing=[1.0],
            epochs=config.demonstration_epochs,
            native=False,
            workers=0,
        )
        return Collector(cloning, functools.partial(_Playback, self))


def _open(folder: Path) -> datasets.Dataset:
    require(folder.is_dir(), f"the demonstrations {folder} are not a folder")
    try:
        rows = datasets.Dataset.load_from_disk(folder)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{folder} is not a dataset as `steadyloop record` or `save_to_disk` writes it "
            f"({type(error).__name__})"
        ) from None
    require(len(rows), f"{folder} holds no steps")
    require(rows.data.nbytes <= MAX_BYTES, f"{folder} is over the limit of {MAX_BYTES >> 30} GiB")
    return rows


def _column(
    rows: datasets.Dataset, name: str, shape: list[int], dtype: type, folder: Path
) -> np.ndarray:
    try:
        values = rows.with_format("numpy", [name], dtype=dtype)[:][name]
        values = np.asarray(values, dtype).reshape(len(rows), *shape)
    except (ValueError, TypeError):
        raise UserError(
            f"in {folder}, `{name}` must hold {math.prod(shape)} numbers a step, to fit this "
            "environment"
        ) from None
    require(np.isfinite(values).all(), f"in {folder}, `{name}` has missing values or NaN")
    return values


class _Playback:
    """Stands in for a `Sampler`. A seed picks a recorded episode."""

    def __init__(self, recorded: Demonstrations) -> None:
        self._recorded = recorded

    def begin(self, seed: int) -> Observation:
        bounds = self._recorded.bounds
        episode = seed % (len(bounds) - 1)
        self._row, self._end = bounds[episode : episode + 2]
        return self._observation()

    def step(self, action: Any) -> Outcome:
        if self._row + 1 == self._end:
            return Outcome(self._observation(), record={"recorded": True})
        self._row += 1
        return Outcome(self._observation())

    def _observation(self) -> Observation:
        return {name: values[self._row] for name, values in self._recorded.observations.items()}

    def advise(self, _: None) -> np.ndarray:
        return self._recorded.labels[self._row]

    def fingerprint(self, _: None) -> str:
        return str(self._row)

    def close(self, _: None) -> None:
        pass
