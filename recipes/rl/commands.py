"""`steadyloop play` and `steadyloop record`, and the export of policies."""

import argparse
from pathlib import Path
from typing import Any

RECIPES = ("policy",)
_MODEL_HELP = "a run, a checkpoint, an exported folder or a Hub id"


def add_commands(commands: Any) -> None:
    play = commands.add_parser("play", help="write an episode of a policy as a GIF")
    play.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    play.add_argument("-o", "--out", type=Path, required=True, help="NAME.gif")
    play.add_argument("-s", "--seed", type=int, default=0, help="the test task (default: 0)")
    play.set_defaults(run=_play)

    record = commands.add_parser("record", help="write demonstrations by a policy or an expert")
    record.add_argument("model", metavar="MODEL", nargs="?", help=f"{_MODEL_HELP}; or --expert")
    record.add_argument("-o", "--out", type=Path, required=True, help="a new folder")
    record.add_argument("-c", "--config", help="without MODEL: a preset or a YAML file")
    record.add_argument("--expert", help="without MODEL: shortest_path, or module:function")
    record.add_argument("--episodes", type=int, default=100, help="(default: 100)")
    record.add_argument("-s", "--seed", type=int, default=0, help="(default: 0)")
    record.set_defaults(run=_record)

    for command in (play, record):
        command.add_argument("--env", help="by default the model's or the config's")
        command.add_argument(
            "--greedy",
            nargs="?",
            const="true",
            metavar="false",
            help="take the likeliest action (default: as the model was validated)",
        )


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _play(arguments: argparse.Namespace) -> None:
    from recipes.rl import recording

    network, config = recording.load_player(arguments.model, _given(arguments, "env", "greedy"))
    recording.write_gif(network, config, arguments.seed, arguments.out.expanduser())


def _record(arguments: argparse.Namespace) -> None:
    from recipes.rl import recording
    from toolkit import require

    given = _given(arguments, "env", "greedy", "expert", "seed")
    network: Any = None
    if arguments.model:
        require(not (arguments.config or arguments.expert), "MODEL takes no -c and no --expert")
        network, config = recording.load_player(arguments.model, given)
    else:
        config = recording.expert_config(arguments.config, given)
    recording.write_demonstrations(network, config, arguments.episodes, arguments.out.expanduser())


def recognises(path: Path) -> bool:
    """AllenAct's checkpoints fit only the Python experiment that made them."""
    return False


def export(model: Any, out: Path) -> None:
    from recipes.rl import trained

    trained.export(model, out)
    print(f"wrote {out}")
