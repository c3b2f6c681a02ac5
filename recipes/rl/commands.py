"""`steadyloop play` and `steadyloop record`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit import UserError, files, require
from toolkit.config import MODEL_HELP


def add_commands(commands: Any) -> None:
    play = commands.add_parser("play", help="write an episode of a policy as a GIF")
    play.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    play.add_argument("-o", "--out", type=files.user_path, required=True, help="NAME.gif")
    play.add_argument("-s", "--seed", type=int, default=0, help="the test task (default: 0)")
    play.set_defaults(run=_play)

    record = commands.add_parser("record", help="write demonstrations by a policy or an expert")
    record.add_argument("model", metavar="MODEL", nargs="?", help=f"{MODEL_HELP}; or --expert")
    record.add_argument("-o", "--out", type=files.user_path, required=True, help="a new folder")
    record.add_argument("-c", "--config", help="without MODEL: a preset or a YAML file")
    record.add_argument("--expert", help="without MODEL: shortest_path, or module:function")
    record.add_argument("--episodes", type=int, default=100, help="(default: 100)")
    record.add_argument("-s", "--seed", type=int, default=0, help="(default: 0)")
    record.set_defaults(run=_record)

    for command in (play, record):
        command.add_argument("--overwrite", action="store_true", help="replace an earlier output")
        command.add_argument("--env", help="by default the model's or the config's")
        command.add_argument(
            "--greedy",
            nargs="?",
            const="true",
            metavar="false",
            help="take the likeliest action (default: as the model was validated)",
        )
        add_encoder_flag(command)


def add_encoder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--network.encoder",
        metavar="MODULE:NAME",
        help="the code of a policy that was trained with this flag",
    )


def _overrides(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


@contextmanager
def _output(arguments: argparse.Namespace) -> Iterator[Path]:
    """Yield the path to write, if it may be replaced."""
    try:
        files.require_replaceable(arguments.out, arguments.overwrite)
        yield arguments.out
    except OSError as error:
        raise UserError(f"cannot write {arguments.out}: {error.strerror}") from None


def _is_recording(folder: Path) -> bool:
    """Tell whether a folder holds a dataset of episodes and nothing else."""
    others = {path.name for path in folder.glob("*") if path.suffix != ".arrow"}
    if others != {"dataset_info.json", "state.json"}:
        return False
    match files.read_json(folder / "dataset_info.json"):
        case {"features": {"episode": _, "action": _}}:
            return True
    return False


def _play(arguments: argparse.Namespace) -> None:
    from recipes.rl.loading import load_with_env
    from recipes.rl.visualization import write_gif

    overrides = _overrides(arguments, "env", "greedy", "network.encoder")
    network, config = load_with_env(arguments.model, overrides)
    with _output(arguments) as out:
        write_gif(network, config, arguments.seed, out)


def _record(arguments: argparse.Namespace) -> None:
    from recipes.rl.config import Config
    from recipes.rl.data.demonstrations import record
    from recipes.rl.envs.probing import with_spaces
    from recipes.rl.loading import load_with_env
    from toolkit import load_config

    overrides = _overrides(arguments, "env", "greedy", "expert", "seed", "network.encoder")
    if arguments.model:
        require(not (arguments.config or arguments.expert), "MODEL takes no -c and no --expert")
        network, config = load_with_env(arguments.model, overrides)
    else:
        network, config = None, with_spaces(load_config(Config, arguments.config, **overrides))
        require(config.expert, "name who acts: a MODEL, or an --expert")
    with _output(arguments) as out:
        require(not out.exists() or _is_recording(out), f"{out} is no recording, so it is kept")
        record(network, config, arguments.episodes, out)
