"""A recipe's `main`: from its command line, and its run's saved config, to a config."""

import argparse
import sys
from collections.abc import Callable, Sequence

import psutil

from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import find_checkpoints
from toolkit.checkpoint.storage import manifest_of
from toolkit.config import settings
from toolkit.config.flags import (
    Parser,
    add_launch_flags,
    parse_flags,
)
from toolkit.config.loading import apply_layers, preset_names, saved_config
from toolkit.config.run_config import Config
from toolkit.config.user_code import require_code_is_named
from toolkit.errors import exit_on_user_error, require
from toolkit.stopping import time_limit_from


def launch(
    train: Callable[[Config], object], kind: type[Config], argv: Sequence[str] | None = None
) -> None:
    """A recipe's `main`: read the command line, and call `train` with the config.

    A `UserError` becomes one line on stderr and exit status 2.

    Args:
        train: The recipe's training function.
        kind: Its subclass of `RunConfig`.
        argv: The flags. By default the program's.
    """
    with exit_on_user_error(), time_limit_from(psutil.Process().create_time()):
        launch_flags, flags = split_launch_flags(sys.argv[1:] if argv is None else argv)
        config = parse_config(kind, flags)
        use_launch_flags(launch_flags, flags)
        train(config)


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


def parse_config(kind: type[Config], argv: Sequence[str] | None = None) -> Config:
    """The config that a command line asks for. An existing run supplies what it leaves out."""
    flags = parse_flags(kind, sys.argv[1:] if argv is None else argv)
    source = flags.pop("config", None)
    config = apply_layers(kind(), source, flags)
    origin = config.folder
    if config.resume:
        checkpoint = find_checkpoints(config.resume)[-1]
        owner = run_folder.owner(checkpoint)
        if owner and not (config.path or config.job_name):
            flags["path"] = str(origin := owner)
        elif not run_folder.recipe_of(origin) or (
            config.mode == "test" and owner != origin.absolute()
        ):
            origin = checkpoint
    recipe = run_folder.recipe_of(origin) or (manifest_of(origin) or {}).get("recipe")
    if recipe:
        require(
            recipe == kind.recipe, f"{origin} belongs to the {recipe} recipe, not {kind.recipe}"
        )
        # The same preset again adds nothing, and would undo the first launch's flags.
        same_preset = source in preset_names(kind) and source == run_folder.preset_of(origin)
        flags.setdefault("path", str(config.folder))
        config = apply_layers(saved_config(kind, origin), None if same_preset else source, flags)
    require_code_is_named(config, flags)
    settings.check_settings(config)
    return config
