"""A recipe's `main`: from its command line, and its run's saved config, to a config."""

import argparse
import gc
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import psutil

from toolkit import observing
from toolkit.checkpoint import run_folder
from toolkit.config import settings
from toolkit.config.flags import (
    Parser,
    add_launch_flags,
    folder_name,
    parse_flags,
    parse_sweeps,
    split_sweeps,
)
from toolkit.config.loading import LAUNCH_KEYS, apply_layers
from toolkit.config.run_config import Config
from toolkit.config.user_code import require_code_is_named
from toolkit.console import is_main_process, is_notebook, logger
from toolkit.errors import Diverged, exit_on_user_error, require
from toolkit.stopping import time_limit


def launch(
    train: Callable[[Config], object], kind: type[Config], argv: Sequence[str] | None = None
) -> None:
    """Read the command line, and call `train` with the config. This is a recipe's `main`.

    With `--sweep`, `train` is called for each value. A `UserError` becomes one line on stderr and
    exit status 2.

    Args:
        train: The recipe's training function.
        kind: Its subclass of `RunConfig`.
        argv: The flags. By default the program's.
    """
    with exit_on_user_error(), time_limit(_start_of_launch()):
        launch_flags, flags = split_launch_flags(sys.argv[1:] if argv is None else argv)
        # A recipe may have a setting of that name.
        has_sweep = "sweep" in {field.name for field in fields(kind)} | set(kind.key_aliases)
        sweeps, shared = ([], flags) if has_sweep else split_sweeps(flags)

        def read_configs() -> list[Config]:
            return _sweep_configs(kind, shared, sweeps) if sweeps else [parse_config(kind, flags)]

        configs = read_configs()
        if configs[0].mirror:
            from toolkit.start import restore_from_mirror

            for config in configs:
                restore_from_mirror(config)
            configs = read_configs()  # The restored run's settings may stand in.
        use_launch_flags(launch_flags, flags)
        if any(config.restarts or config.auto_accumulate for config in configs):
            _supervise(max(config.restarts for config in configs))
        if sweeps:
            _train_sweep(train, configs)
        else:
            train(configs[0])


def _start_of_launch() -> float:
    """Return when this program, or whatever restarted it, began, on the monotonic clock."""
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    began = psutil.Process(os.getppid() if is_restart else None).create_time()
    return time.monotonic() - max(time.time() - began, 0)


def _supervise(restarts: int) -> None:
    """Become the supervisor of a copy of this program, unless this is that copy."""
    from toolkit.distributed.processes import die_with_parent
    from toolkit.unattended.supervisor import NEEDS_LAUNCH, is_supervised, supervise

    if not is_supervised():
        require(not is_notebook(), NEEDS_LAUNCH)
        supervise(restarts)
    die_with_parent()


def _sweep_configs(kind: type[Config], argv: list[str], sweeps: list[str]) -> list[Config]:
    """Make a config for each combination, all in one folder. A mistake in any is refused now."""
    flags, combinations = parse_flags(kind, argv), parse_sweeps(sweeps)
    require("resume" not in flags, "a sweep resumes by itself; leave out --resume")
    for key in combinations[0]:
        require(key not in LAUNCH_KEYS, f"{key} cannot be swept")
        require(key not in flags, f"{key} is given both as a flag and in --sweep; keep one")
    base = apply_layers(kind(), flags.pop("config", None), flags)
    root = base.folder if base.path or base.job_name else Path(f"{base.folder}-sweep")
    require(
        not run_folder.recipe_of(root),
        f"{root} is a run, and a sweep needs a folder of its own; choose another --path",
    )
    configs = []
    for setting in combinations:
        swept = (f"--{key}={value}" for key, value in setting.items())
        name = folder_name(setting)
        places = {"path": str(root / name), "mirror": base.mirror and f"{base.mirror}/{name}"}
        configs.append(parse_config(kind, [*argv, *swept], **places))
    return configs


def _train_sweep(train: Callable[[Config], object], configs: list[Config]) -> None:
    """Train or resume each run, and compare them. One that diverges holds up no other."""
    from toolkit.logs.comparing import compare_runs

    diverged = []
    for number, config in enumerate(configs, 1):
        logger.info(f"\nsweep {number}/{len(configs)}: {config.folder.name}")
        try:
            train(config)
        except Diverged as error:
            logger.warning(str(error))
            diverged.append(config.folder.name)
        gc.collect()  # The last run's networks may be in a cycle, and would keep their memory.
    folders = [config.folder for config in configs if run_folder.recipe_of(config.folder)]
    if folders and is_main_process():
        logger.info("\n" + compare_runs(folders, folders[0].parent / "compare.png", overwrite=True))
    require(not diverged, f"these runs of the sweep diverged: {'; '.join(diverged)}")


def split_launch_flags(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Split `argv` into the parsed `-g` and `-d`, and all the other flags."""
    parser = Parser(add_help=False)
    add_launch_flags(parser)
    return parser.parse_known_args(argv)


def use_launch_flags(chosen: argparse.Namespace, flags: Sequence[str]) -> None:
    """Replace this process with a launch, if `-g` or `-d` asks for one.

    Args:
        chosen: The first result of `split_launch_flags`.
        flags: Its second result, which the new processes get.
    """
    if chosen.gpu or chosen.dist is not None:
        from toolkit.distributed.launching import use_shorthands

        use_shorthands(chosen.gpu and ",".join(chosen.gpu), chosen.dist, flags)


def parse_config(kind: type[Config], argv: Sequence[str] | None = None, **chosen: Any) -> Config:
    """Return the checked config that a command line asks for, by the rules of `find_start`.

    Args:
        kind: The recipe's config class.
        argv: The flags. By default the program's.
        **chosen: Settings that the program chooses, and which do not count as the user's.
    """
    flags = parse_flags(kind, sys.argv[1:] if argv is None else argv)
    values = {key: value for key, value in flags.items() if key != "config"}
    asked = apply_layers(kind(), flags.get("config"), values | chosen)
    from toolkit.start import find_start  # It loads torch, for which `--help` should not wait.

    config = find_start(asked, flags).config
    observing.observer.parsed(config)
    require_code_is_named(config, flags)
    settings.check_settings(config)
    return config
