"""The settings that every recipe shares."""

import fnmatch
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from toolkit import observing
from toolkit.config import settings, unread
from toolkit.console import logger
from toolkit.errors import require
from toolkit.files import user_path

_GENERIC_FOLDER_NAMES = {"data", "images", "train", "training"}
HARMLESS_KEYS = (
    *("steps", "save_every", "validate_every", "log_every", "keep", "timeout_minutes"),
    *("workers", "cache_dir", "data", "val_data", "save_minutes", "max_hours", "log_with"),
    *("test_data", "restarts", "skip_bad_steps", "auto_accumulate"),
)
BIT_CHANGING_KEYS = (
    *("schedule_steps", "accumulate", "threads", "precision", "plain", "compile", "graphs"),
    *("sync_batch_norm", "deterministic"),
)
"""The keys that may change on resume, at the cost of bit-identity with an unchanged run."""


@dataclass
class RunConfig:
    """The settings that every recipe has. Subclass it as a dataclass, and add your own.

    Each field is a YAML key and a flag, with its docstring as help.

    Example:
        @dataclass
        class Config(RunConfig):
            recipe = "mine"
            width: int = 64
    """

    recipe: ClassVar[str] = "run"
    presets: ClassVar[Path | None] = None
    """The folder of this recipe's `NAME.yml` presets."""
    may_change: ClassVar[tuple[str, ...]] = ()
    """Patterns of further keys that may change on resume, as they do not affect training."""
    key_aliases: ClassVar[dict[str, str]] = {"lr": "schedule.lr"}
    """Shortcuts for keys and flags. A field of the same name takes precedence."""
    code_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that name code to import. Each launch must give them itself, and not through a file."""
    weight_keys: ClassVar[tuple[str, ...]] = ("init",)
    """Keys that name initial weights. The same name must go on meaning the same weights."""
    gains_from_cpu_bf16: ClassVar[bool] = True
    """False for networks so small that casting would cost a CPU more than it saves."""
    epochs_set_length: ClassVar[bool] = True
    """False for a recipe whose `epochs` means something other than the length of the run."""

    config: str | None = None
    """A preset's name or a YAML file. A file may build on another with its own `config:` key."""
    path: str | None = None
    """The run folder. By default runs/RECIPE/JOB_NAME."""
    job_name: str | None = None
    """By default made from the preset, the variant, the data and the seed."""
    mode: Literal["train", "test"] = "train"
    """Train and then test, or only test."""
    resume: str | None = None
    """This checkpoint instead of the newest. In test mode also a folder or a glob of them."""
    init: str | None = None
    """Start from these weights, at step 0."""
    data: str | None = None
    """The training data."""
    val_data: str | None = None
    """The validation data. By default the data's own split, or a stable part that is held out."""
    seed: int = 0
    """Decides the initial weights, the sample order and every augmentation."""
    steps: int = 1000
    """Where training stops."""
    schedule_steps: int | None = None
    """The length of the schedules. By default the `steps` of the first launch."""
    batch_size: int = 8
    """Samples per step, over all processes and micro-batches."""
    accumulate: int = 1
    """Split each batch into this many micro-batches. Batch norm sees one at a time. Or `auto`."""
    workers: int | None = None
    """Loader workers per process. By default none on a CPU, and the spare cores with a GPU."""
    threads: int | None = None
    """Threads per process. By default the usable cores divided by the processes."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` takes the launch profile's fp16 or bf16, else the best for the device."""
    plain: bool = False
    """Turn off what is done only for speed: fp32, eager, unfused, and the default layout."""
    compile: bool | None = None
    """Compile the networks. By default on a GPU, for schedules of 5,000 steps or more."""
    deterministic: bool = False
    """Use only repeatable GPU kernels, for a bit-identical resume. Turns cudnn.benchmark off."""
    cache_dir: str = "~/.cache/steadyloop"
    """Where derived data is kept."""
    save_every: int = 1000
    """Steps between checkpoints. With 0, only the best and the last are saved."""
    save_minutes: float = 0
    """Also save when this many minutes have passed since the last save. 0 turns it off."""
    max_hours: float = 0
    """Save and stop before this launch has run so long. 0 sets no limit."""
    validate_every: int = 1000
    """Steps between validations. 0 turns them off."""
    log_every: int = 50
    """Steps between logged means. 0 turns them off."""
    log_with: list[str] = field(default_factory=list)
    """Trackers to log to beside TensorBoard: any that Accelerate supports, such as wandb."""
    keep: int = 3
    """How many checkpoints to keep besides the best. 0 keeps all."""
    test_data: str | None = field(default=None, kw_only=True)
    """The data of the final test. By default the data's own test split, or the validation data."""
    group_by: str | None = field(default=None, kw_only=True)
    """A regular expression. Samples whose names give the same match stay in the same split."""
    epochs: float | None = field(default=None, kw_only=True)
    """Train for this many passes over the data, in place of `steps`."""
    graphs: bool = field(default=True, kw_only=True)
    """Replay steps as CUDA graphs, where the recipe offers that."""
    sync_batch_norm: bool = field(default=True, kw_only=True)
    """Take batch norm's statistics over all processes. If not, results depend on their number."""
    timeout_minutes: float = field(default=120.0, kw_only=True)
    """How long a process may make no progress before the launch fails."""
    restarts: int = field(default=0, kw_only=True)
    """How often to go on from the last checkpoint after a crash or a hang."""
    skip_bad_steps: int = field(default=0, kw_only=True)
    """How many steps with a NaN or an infinity to undo, before the next one stops the run."""
    auto_accumulate: bool = field(default=False, kw_only=True)
    """Go on with more micro-batches after running out of memory. `--accumulate auto` sets it."""
    mirror: str | None = field(default=None, kw_only=True)
    """Keep a copy of the run at this fsspec URL, and restore it from there."""
    profile: int = field(default=0, kw_only=True)
    """Trace this many steps, and print where their time and memory go."""

    def check(self) -> None:
        """Raise a `UserError` for values that make no sense. Nested groups may have their own."""
        settings.check_at_least(1, self, "batch_size", "accumulate", "threads", "schedule_steps")
        settings.check_at_least(
            0, self, "seed", "steps", "workers", "keep", "max_hours", "save_minutes"
        )
        settings.check_at_least(0, self, "save_every", "validate_every", "log_every")
        settings.check_at_least(0, self, "restarts", "skip_bad_steps", "profile")
        for name in ("timeout_minutes", *["epochs"] * self.epochs_set_length):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be more than 0, not {value}")
        advice = "to keep a copy of the run in a remote store, give its URL as --mirror"
        require("://" not in str(self.path), f"--path must be a local folder; {advice}")
        require(
            self.job_name is None or Path(self.job_name).name == self.job_name != "..",
            f"job_name {self.job_name!r} must be a plain name; give a folder with --path",
        )

    def translate(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrite another program's keys in `values`, a file's or the flags', as this config's."""
        return values

    def variant(self) -> list[str]:
        """Return words for the default job name, beyond the preset, the data and the seed."""
        return []

    def default_preset(self) -> str | None:
        """Return the preset for a command line that names none, if the defaults will not do."""
        return None

    def describe_training(self) -> str:
        """Describe this run in a few words, for the list of stages that a launch prints."""
        length = f"{self.epochs:g} epochs" if self.pending_epochs else f"{self.steps:,} steps"
        return f"{length} of {self.batch_size} samples"

    def allows_change(self, key: str) -> bool:
        """Tell whether the dotted `key` may change when a run resumes."""
        shared = (*HARMLESS_KEYS, *BIT_CHANGING_KEYS, *["epochs"] * self.epochs_set_length)
        return any(fnmatch.fnmatch(key, pattern) for pattern in (*shared, *self.may_change))

    @property
    def pending_epochs(self) -> float | None:
        """The length of training in epochs, until the data's size has turned that into `steps`."""
        return self.epochs if self.epochs_set_length and self.mode == "train" else None

    def with_epochs_counted(self, epoch_size: int) -> Self:
        """Return this config with any `pending_epochs` over `epoch_size` samples as `steps`."""
        if not (epochs := self.pending_epochs):
            return self
        steps = math.ceil(round(epochs * epoch_size / self.batch_size, 6))
        logger.info(f"{epochs:g} epochs of {epoch_size:,} samples are {steps:,} steps")
        return replace(self, steps=steps, epochs=None)

    @property
    def folder(self) -> Path:
        """The run folder."""
        path = self.path or Path("runs", self.recipe, self.job_name or self._default_job_name())
        return observing.observer.folder(user_path(path))

    @property
    def cache(self) -> Path:
        """`cache_dir` as a path."""
        return user_path(self.cache_dir)

    def _default_job_name(self) -> str:
        words = [Path(self.config or "demo").stem, *self.variant()]
        if self.data:
            data = user_path(self.data).absolute()
            words += [data.parent.name] * (data.stem.lower() in _GENERIC_FOLDER_NAMES)
            words.append(data.stem)
        if self.init:
            words.append(f"from-{Path(self.init).stem}")
        if self.seed != RunConfig.seed:
            words.append(f"seed{self.seed}")
        return re.sub(r"[^\w.-]+", "_", "-".join(dict.fromkeys(filter(None, words))))


unread.watch(RunConfig, "init", *unread.DATA_KEYS)
Config = TypeVar("Config", bound=RunConfig)
