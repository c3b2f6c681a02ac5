"""Recorded episodes as a `datasets` dataset with one row per step, and their playback."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np

from recipes.rl.config import MAX_TASKS, Config
from recipes.rl.data.collector import Collector
from recipes.rl.data.episodes import Episode, episode_pool, play
from recipes.rl.envs.sampler import Outcome, Records, training_seed, with_failures
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.spaces import MASK, Observation, Spaces
from toolkit import Evaluation, UserError, files, format_values, logger, require
from toolkit.data import fingerprint_files

MAX_BYTES = 4 << 30


def record(network: ActorCritic | None, config: Config, count: int, out: Path) -> None:
    """Write `count` episodes by the network, or else the expert, replacing any folder at `out`.

    The columns are `episode`, `action`, and each input as text or as a flat list.
    """
    require(count >= 1, f"episodes must be at least 1, not {count}")
    require(count <= MAX_TASKS, f"episodes must be at most {MAX_TASKS:,}, not {count}")
    taken = config.spaces.inputs.keys() & {"episode", "action"}
    require(not taken, f"{config.env} observes {sorted(taken)}, a name that a recording needs")
    seeds = [training_seed(config.seed, "demonstration", number) for number in range(count)]
    out.parent.mkdir(parents=True, exist_ok=True)
    # The path is absolute, or `datasets` would take `~old runs` for a user's home.
    with TemporaryDirectory(prefix=".partial-", dir=out.parent.absolute()) as scratch:
        with closing(episode_pool(config)) as pool:
            episodes = play(network, seeds, pool, config, keep_observations=True)
            dataset, records = _as_dataset(episodes, config.spaces)
        dataset.save_to_disk(Path(scratch, "new"))
        if out.exists():
            out.rename(Path(scratch, "old"))
        Path(scratch, "new").rename(out)
    means = Evaluation.gather(dict(enumerate(with_failures(records.values())))).means
    logger.info(f"wrote {out}: {format_values(means)}")


def _as_dataset(episodes: Iterable[Episode], spaces: Spaces) -> tuple[datasets.Dataset, Records]:
    columns, records, size = defaultdict(list), {}, 0
    for number, episode in enumerate(episodes):
        records[number] = episode.record
        for observation, action in zip(episode.observations, episode.actions, strict=True):
            taken = spaces.for_env(action)
            taken = spaces.flatten(taken) if spaces.action_parts else taken
            row = {"episode": number, "action": taken, **observation}
            for name, value in row.items():
                columns[name].append(value.ravel() if isinstance(value, np.ndarray) else value)
                size += getattr(value, "nbytes", 0)
        require(size <= MAX_BYTES, f"{number + 1} episodes pass the limit of {MAX_BYTES >> 30} GiB")
    return datasets.Dataset.from_dict(dict(columns)), records


@dataclass
class Demonstrations:
    """All recorded steps, in memory."""

    observations: dict[str, Any]
    labels: np.ndarray
    bounds: np.ndarray
    """The row where each episode begins, and then the number of rows."""
    fingerprint: str

    @classmethod
    def load(cls, config: Config) -> "Demonstrations":
        """Read the recording that `config.data` names, and check it against the spaces."""
        folder, spaces = files.user_path(config.data or ""), config.spaces
        rows = _open(folder)
        wanted = {name: (source.shape, source.dtype) for name, source in spaces.inputs.items()}
        wanted |= {MASK: ([spaces.options], bool)} if spaces.masked else {}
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
        labels, episodes = _labels(rows, spaces, folder), list(map(str, rows["episode"][:]))
        bounds = np.flatnonzero([True, *(a != b for a, b in pairwise(episodes)), True])
        tables = [folder / name for name in files.list_files(folder, [".arrow"])]
        return cls(observations, labels, bounds, fingerprint_files(tables, config.cache))


@contextmanager
def open_collectors(
    config: Config, recorded: Demonstrations | None
) -> Iterator[dict[str, Collector]]:
    """Yield a collector for each source that the losses learn from: demonstrations, then envs."""
    collectors = {}
    if recorded and config.losses.get("demonstrations"):
        # This is behaviour cloning, with the recording as both the environment and the expert.
        cloning = dataclasses.replace(
            config,
            losses={"imitation": config.losses["demonstrations"]},
            teacher_forcing=[1.0],
            epochs=config.demonstration_epochs,
            native=False,
            workers=0,
        )
        collectors["demonstrations"] = Collector(cloning, functools.partial(_Playback, recorded))
    if config.live_losses:
        collectors["envs"] = Collector(config)
    try:
        yield collectors
    finally:
        for collector in collectors.values():
            collector.close()


def _labels(rows: datasets.Dataset, spaces: Spaces, folder: Path) -> np.ndarray:
    flat = _column(rows, "action", [sum(part.size for part in spaces.parts)], np.float32, folder)
    try:
        return spaces.encode(flat)
    except ValueError:
        raise UserError(f"{folder} holds actions beyond the {spaces.options} in use") from None


def _open(folder: Path) -> datasets.Dataset:
    files.require_no_dangling_link(folder)
    require(folder.is_dir(), f"the demonstrations {folder} are not a folder")
    try:
        rows = datasets.Dataset.load_from_disk(folder.absolute())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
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
    except (ValueError, TypeError, OverflowError):
        raise UserError(
            f"in {folder}, `{name}` must hold {math.prod(shape)} numbers a step, to fit this "
            "environment"
        ) from None
    require(np.isfinite(values).all(), f"in {folder}, `{name}` has missing values or NaN")
    return values


class _Playback:
    """A stand-in for a `Sampler`, whose seed picks a recorded episode."""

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

    def ask_expert(self, _: None) -> np.ndarray:
        return self._recorded.labels[self._row]

    def fingerprint(self, _: None) -> str:
        return str(self._row)

    def close(self, _: None) -> None:
        pass
