"""A run's training, validation and test samples. No content is in two of them.

- Validation is `--val_data`, or else the data's own split, or else a stable part that is held out.
- The test is `--test_data`, or else the data's own split, or else the validation samples again.
- A sample that is held out leaves training, as does every copy of it and the rest of its group.
- A run records what it trained on. A later test of that must name it, and counts it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from toolkit import files
from toolkit.checkpoint import discovery, run_folder
from toolkit.checkpoint.models import SavedModel, find_model
from toolkit.config import unread
from toolkit.config.run_config import RunConfig
from toolkit.console import is_main_process, logger
from toolkit.data import hashes
from toolkit.data.parts import Part, groups_of, require_groups
from toolkit.errors import UserError, require
from toolkit.metrics import Evaluation
from toolkit.run import Run
from toolkit.start import find_start

_RECORD = "trained_on.npy"


class Samples(Protocol):
    """A collection that can be split, such as `Photos`."""

    @property
    def unit(self) -> str:
        """The word for what has one name, and so is never divided: a photo, a clip, a case."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def sizes(self) -> np.ndarray:
        """Each sample's bytes, or another positive number that its copies share, unread."""

    def hashes(self, indices: Sequence[int]) -> np.ndarray:
        """Hash the content of these samples. One that has none gets 0."""

    def select(self, indices: Sequence[int]) -> Self: ...

    def hold_out(self, share: float, *, group_by: str | None) -> tuple[Self, Self]: ...


S = TypeVar("S", bound=Samples)
OpenParts = Callable[[str, Sequence[Part]], Iterator[tuple[Part, S]]]


@dataclass(frozen=True)
class Splits(Generic[S]):
    """The answer of `split_data`. Each list has a collection for each source."""

    training: list[S]
    """In test mode it holds one empty collection."""
    validation: list[S]
    test: list[S]
    test_name: str | None = None
    """What the result calls the test data, if no setting names it."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprints to give `Run`."""
        parts = {"data": self.training, "val_data": self.validation}
        parts |= {} if self.test is self.validation else {"test_data": self.test}
        return {key: files.digest(one.fingerprint for one in part) for key, part in parts.items()}

    def record_training(self, run: Run) -> None:
        """Keep the training samples' hashes in the run folder. Call it after `run.resume`."""
        is_new = run.config.mode == "train" and not discovery.checkpoints_in_run(run.folder)
        if is_new and is_main_process():
            inherited = _read_record(run.config)
            known = [*map(_identities, self.training), *([] if inherited is None else [inherited])]
            with files.atomic(run.folder / _RECORD) as partial:
                np.save(partial, np.unique(np.concatenate(known)))

    def record_test(self, run: Run, evaluation: Evaluation) -> None:
        """Call `run.record_test`, adding `trained_on`: how many test samples were trained on.

        That is left out for weights that have no record, such as an export's.
        """
        means = dict(evaluation.means)
        if (record := _read_record(run.config)) is not None:
            means["trained_on"] = sum(int(_is_recorded(one, record).sum()) for one in self.test)
        if count := means.get("trained_on"):
            logger.warning(f"this score is not held out: {count:,} of its samples were trained on")
        run.record_test(Evaluation(evaluation.tasks, means), self.test_name)


def split_data(
    config: RunConfig,
    open_parts: OpenParts[S],
    share: float,
    extra_data: Sequence[str] = (),
    extra_val_data: Sequence[str] = (),
) -> Splits[S]:
    """Open `data`, `val_data` and `test_data`, and keep them apart by content and `group_by`.

    Args:
        config: The run's settings.
        open_parts: `open_parts(source, wanted)` yields each wanted part that the source has, in
            that order, with its samples. A source without splits is all "train". The source ""
            is the built-in data.
        share: The share to hold out of a source that has no validation part.
        extra_data: Further sources of training data.
        extra_val_data: Further sources of validation data.

    Example:
        splits = split_data(config, partial(open_photo_parts, cache=config.cache), share=0.1)
    """

    def first_of(source: str, *wanted: Part) -> S:
        return next(open_parts(source, wanted))[1]

    for key in unread.DATA_KEYS:
        unread.note_read(config, key)
    trains, group_by = config.mode == "train", config.group_by
    val_sources = [source for source in (config.val_data, *extra_val_data) if source]
    tests_val_data = not trains and _names_only_val_data(config)
    test: list[S] = []
    if config.test_data and not tests_val_data:
        test = [first_of(config.test_data, "test", "val", "train")]
    if not trains and (test or val_sources):  # The training data may be long gone.
        test = test or [first_of(source, "val", "test", "train") for source in val_sources]
        return _for_test(test, config.val_data if tests_val_data else None)

    validation = [first_of(source, "val", "test", "train") for source in val_sources]
    sources = [source for source in (config.data, *extra_data) if source] or [""]
    opened = [_open_own_parts(source, open_parts, config, bool(validation)) for source in sources]
    validation += [parts["val"] for parts in opened if "val" in parts]
    # A test split that `val_data` names, or has fallen back on, is no longer a test.
    own_tests = {
        source: parts["test"]
        for source, parts in zip(sources, opened, strict=True)
        if "test" in parts and not (val_sources and _share_content(parts["test"], validation).any())
    }
    test += own_tests.values()

    training, units = [], []
    for parts in opened:
        samples = _without(parts["train"], test, "training", "test", group_by)
        if not val_sources and "val" not in parts:
            samples, held_out = samples.hold_out(share, group_by=group_by)
            validation.append(held_out)
            units.append(samples.unit)
        training.append(samples)
    training = [_without(one, validation, "training", "validation", group_by) for one in training]
    validation = [_without(one, test, "validation", "test", group_by) for one in validation]

    name = " and ".join(f"the test part of {key or 'the built-in data'}" for key in own_tests)
    if not trains:
        record = _read_record(config)
        test = [_without_recorded(samples, record) for samples in test or validation]
        return _for_test(test, name or None)
    _describe({"training": training, "validation": validation, "test": test}, units, group_by)
    return Splits(training, validation, test or validation, name or None)


def _for_test(test: list[S], name: str | None) -> Splits[S]:
    return Splits([test[0].select([])], test, test, name)


def _names_only_val_data(config: RunConfig) -> bool:
    """Tell whether a test has named its `val_data`, and only inherited a run's `test_data`."""
    saved = find_start(config).saved if config.test_data and config.val_data else None
    is_inherited = saved and saved.config.test_data == config.test_data
    return bool(saved and is_inherited and saved.config.val_data != config.val_data)


def _open_own_parts(
    source: str, open_parts: OpenParts[S], config: RunConfig, has_validation: bool
) -> dict[Part, S]:
    """Open a source's training part, and those of its others that no setting replaces."""
    wanted: list[Part] = ["train"] if has_validation else ["train", "val"]
    parts = dict(open_parts(source, wanted if config.test_data else [*wanted, "test"]))
    require("train" in parts, f"{source} holds only held-out splits; name what to train on in it")
    if config.group_by:
        require_groups(parts["train"].names, config.group_by)
    return parts


def _share_content(samples: S, others: list[S]) -> np.ndarray:
    """Return a mask of the samples that have a copy among `others`."""
    is_shared = np.zeros(len(samples.sizes), bool)
    for part in others:
        # Only samples of equal size can be copies, so few of a large collection are read.
        ours = np.flatnonzero(np.isin(samples.sizes, part.sizes[part.sizes > 0])).tolist()
        theirs = part.hashes(np.flatnonzero(np.isin(part.sizes, samples.sizes[ours])).tolist())
        is_shared[ours] |= np.isin(samples.hashes(ours), theirs[theirs != 0])
    return is_shared


def _without(samples: S, held_out: list[S], role: str, other: str, group_by: str | None) -> S:
    """Leave out the samples that share their content or their group with a held-out one."""
    is_shared = _share_content(samples, held_out)
    if held_out and (group_by or is_shared.any()):
        groups = groups_of(samples.names, group_by) if group_by else samples.names
        taken = {groups[index] for index in np.flatnonzero(is_shared).tolist()}
        for part in held_out:
            taken.update(groups_of(part.names, group_by) if group_by else ())
        is_shared |= [bool(group) and group in taken for group in groups]
    cause = f"they{' or their groups' * bool(group_by)} are in the {other} data too"
    advice = f"Give other {other} data, or leave that setting out to have a part held out"
    return _leave_out(samples, is_shared, role, cause, advice)


def _without_recorded(samples: S, record: np.ndarray | None) -> S:
    if record is None:
        return samples
    advice = "Give the run's own data and split, or name the data to score with --test_data"
    cause = "the weights were trained on them"
    return _leave_out(samples, _is_recorded(samples, record), "the test", cause, advice)


def _leave_out(samples: S, is_left_out: np.ndarray, role: str, cause: str, advice: str) -> S:
    if not is_left_out.any():
        return samples
    names = samples.names
    listed = files.count_and_name([names[index] for index in np.flatnonzero(is_left_out).tolist()])
    require(not is_left_out.all(), f"no sample is left for {role}, as {cause}: {listed}. {advice}")
    logger.warning(f"left out of {role}, as {cause}: {listed}")
    return samples.select(np.flatnonzero(~is_left_out).tolist())


def _describe(parts: dict[str, list[S]], units: list[str], group_by: str | None) -> None:
    counts = {role: sum(len(one.sizes) for one in part) for role, part in parts.items() if part}
    rule = "as the data gives them" + "; see --group_by" * (not group_by)
    if group_by:
        rule = f"split by the match of {group_by}"
    elif units:
        rule = f"split by {' and '.join(sorted({*units}))}; --group_by keeps related ones together"
    logger.info(f"samples: {', '.join(f'{n:,} {role}' for role, n in counts.items())} ({rule})")


# The record of what a run trained on


def _identities(samples: Samples) -> np.ndarray:
    """Identify samples by content or, if there are too many to read, by file name and size."""
    everyone = range(len(samples.sizes))
    is_small = len(hashes.indices_to_hash(samples.sizes)) == len(everyone)
    return samples.hashes(everyone) if is_small else _by_name_and_size(samples)


def _by_name_and_size(samples: Samples) -> np.ndarray:
    pairs = zip(samples.names, samples.sizes.tolist(), strict=True)
    texts = (f"{name.rpartition('/')[2]} {size}".encode(errors="replace") for name, size in pairs)
    return np.fromiter(map(hashes.hash_bytes, texts), np.uint64)


def _is_recorded(samples: Samples, record: np.ndarray) -> np.ndarray:
    by_content = np.isin(samples.hashes(range(len(samples.sizes))), record[record != 0])
    return by_content | np.isin(_by_name_and_size(samples), record)


def _read_record(config: RunConfig) -> np.ndarray | None:
    """Read what this launch's weights have trained on, if the run that they come from says."""
    run = _run_of_weights(config)
    if not run or not (run / _RECORD).is_file():
        return None
    try:
        return np.load(run / _RECORD)
    except (OSError, ValueError, EOFError):
        raise UserError(f"{run / _RECORD} is damaged; delete it to go on without it") from None


def _run_of_weights(config: RunConfig) -> Path | None:
    has_own = discovery.checkpoints_in_run(config.folder)
    if config.resume and (config.mode == "test" or not has_own):
        return run_folder.owner(discovery.find_checkpoints(config.resume)[-1])
    if has_own:
        return config.folder
    model = config.init and files.user_path(config.init).exists() and find_model(config.init)
    return run_folder.owner(model.folder) if isinstance(model, SavedModel) else None
