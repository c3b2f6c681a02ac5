"""The flags and run folders of ZITS's `FTR_train.py` and `TSR_train.py`."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from recipes.inpainting.compat import config_keys
from recipes.inpainting.compat.checkpoints import read_step
from toolkit import RunConfig, distributed, logger, newest_checkpoint, require
from toolkit.checkpoint import recipe_of
from toolkit.config import Parser
from toolkit.distributed import gpu_ids, relaunch

_LAUNCH_FLAGS = ("--nodes", "--gpus", "--GPU_ids", "--node_rank", "--DDP")
_LATEST = "InpaintingModel_gen.pth"
# The sub-folder in which a run of the original program is continued.
_INSIDE = "steadyloop"
_TSR_RENAMED = {
    "data_path": "data",
    "validation_path": "val_data",
    "train_line_path": "structure.wireframes",
    "valid_mask_path": "val_masks",
    "lr": "schedule.lr",
    "print_freq": "log_every",
    "image_size": "transformer.size",
    "n_layer": "transformer.layers",
    "n_embd": "transformer.width",
    "n_head": "transformer.heads",
}
_TSR_NO_EFFECT = {
    "val_line_path": "validation finds lines in the known pixels alone",
    "local_rank": "the launcher sets it",
    "AMP": "mixed precision is chosen from the device",
}
_TSR_VALUED = (*_TSR_RENAMED, "name", "ckpt_path", "resume_ckpt", "val_line_path", "local_rank")
_TSR_OTHERS = ("train_epoch", "mask_path", "mask_rates", "MaP", "AMP")
_FIRST_PHASE_EPOCHS = 12


def ftr_flags(argv: Sequence[str], defaults: RunConfig) -> list[str]:
    """Rewrite `FTR_train.py`'s flags as Steadyloop's. Other flags pass through, and win."""
    parser = _launch_parser()
    parser.add_argument("--path", "--checkpoints")
    parser.add_argument("--config_file", "-c", "--config")
    parser.add_argument("--lama", nargs="?", const="true", default="false")
    arguments, others = parser.parse_known_args(argv)

    # As in the original, the copy in the run folder wins over the file that is named.
    folder = Path(arguments.path or "").expanduser()
    copy = folder / "config.yml"
    is_original = arguments.path and not recipe_of(folder) and config_keys.is_zits_config(copy)
    file = copy if is_original else Path(arguments.config_file or "").expanduser()
    is_zits_file = config_keys.is_zits_config(file)
    if not is_zits_file and not _has_flag(argv, ["--config_file", "--checkpoints", *_LAUNCH_FLAGS]):
        return list(argv)

    _check_launch(arguments)
    if _has_flag(argv, ["--config_file"]):
        require(file.is_file(), f"the config file {file} does not exist")
    lama = arguments.lama.lower() in ("true", "yes")
    values = {"config": arguments.config_file, "path": arguments.path, "lama": lama or None}
    if is_zits_file:
        values["config"] = "lama" if lama else "zits"
        values["job_name"] = None if arguments.path else f"{file.stem}{'-lama' * lama}"
        is_continued = is_original and (folder / _LATEST).is_file()
        if is_original:
            values["path"] = str(folder / _INSIDE)
            logger.info(
                f"{folder} is a run of the original program: using its config.yml, "
                f"and writing to {values['path']}"
            )
        iteration = read_step(folder / _LATEST) if is_continued else 0
        values |= config_keys.translate(file, defaults, lama, iteration)
        if is_continued:
            values["init"] = str(folder / _LATEST)
            values |= dict.fromkeys(("stages.lama.weights", "stages.lama.discriminator"))
    return _launched(arguments, values, others)


def tsr_flags(argv: Sequence[str]) -> list[str]:
    """Rewrite `TSR_train.py`'s flags as Steadyloop's. Other flags pass through, and win."""
    known = [f"--{name}" for name in (*_TSR_VALUED, *_TSR_OTHERS) if name != "local_rank"]
    if not _has_flag(argv, [*known, *_LAUNCH_FLAGS]):
        return list(argv)
    parser = _launch_parser()
    for name in _TSR_VALUED:
        parser.add_argument(f"--{name}")
    parser.add_argument("--train_epoch", type=int)
    for name in ("mask_path", "mask_rates"):
        parser.add_argument(f"--{name}", nargs="+")
    for name in ("MaP", "AMP"):
        parser.add_argument(f"--{name}", action="store_true")
    arguments, others = parser.parse_known_args(argv)
    _check_launch(arguments)
    for name, reason in _TSR_NO_EFFECT.items():
        if vars(arguments)[name]:
            logger.warning(f"--{name} has no effect: {reason}")

    values: dict[str, Any] = {"config": "zits", "seed": 42}
    values |= {new: vars(arguments)[old] for old, new in _TSR_RENAMED.items()}
    values["epochs"] = arguments.train_epoch or (15 if arguments.MaP else _FIRST_PHASE_EPOCHS)
    values["mask_predict_from"] = 0 if arguments.MaP else 1
    if arguments.mask_path:
        values["masks.files"] = _items(arguments.mask_path)
    if arguments.mask_rates or len(values.get("masks.files", ())) == 2:
        rates = _items(arguments.mask_rates or ["0.4,0.8,1"])
        values["masks.shares"] = config_keys.mask_shares(rates, "--mask_rates")
    return _launched(arguments, values | _run_location(arguments), others)


def _items(words: list[str]) -> list[str]:
    """Read a list that was typed as separate words, or as in Python."""
    if len(words) == 1 and not Path(words[0]).exists():
        words = words[0].strip("[]").split(",")
    return [word.strip(" '\",") for word in words]


def _run_location(arguments: Any) -> dict[str, Any]:
    """Return the run folder and the weights to start from. `--MaP` is a second run."""
    folder = Path(arguments.ckpt_path or "ckpt", arguments.name or "tsr").expanduser()
    latest = folder / "latest.pth"
    name = arguments.resume_ckpt
    candidates = [Path(name), folder / name] if name else [latest]
    start = next(filter(Path.is_file, candidates), None)
    require(start or name in (None, latest.name), f"--resume_ckpt {name} does not exist")
    first = folder / _INSIDE if latest.is_file() else folder
    path = first.with_name(f"{first.name}-MaP") if arguments.MaP else first
    if arguments.MaP and (first_phase := newest_checkpoint(first)):
        start = first_phase
    if start is None:
        return {"path": str(path)}
    logger.info(f"carrying on from {start}, in {path}")
    return {"path": str(path), "init": str(start), "init_step": read_step(start)}


def _has_flag(argv: Sequence[str], flags: Sequence[str]) -> bool:
    return any(word.partition("=")[0] in flags for word in argv)


def _launch_parser() -> Parser:
    """Return a parser of the launch flags that both programs have."""
    parser = Parser(add_help=False)
    for flag in ("--nodes", "--gpus", "--node_rank"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--GPU_ids")
    parser.add_argument("--DDP", action="store_true")
    return parser


def _check_launch(arguments: argparse.Namespace) -> None:
    asked = [flag for flag in _LAUNCH_FLAGS if vars(arguments)[flag[2:]] not in (None, False)]
    require(
        not (asked and distributed.is_launched()),
        f"{' and '.join(asked)} start the processes themselves: run this with plain `python`, "
        "or leave them out under a launcher",
    )
    nodes, count = (1 if value is None else value for value in (arguments.nodes, arguments.gpus))
    require(nodes >= 1 and count >= 1, "--nodes and --gpus must be at least 1")
    require(0 <= (arguments.node_rank or 0) < nodes, f"--node_rank must be from 0 to {nodes - 1}")
    require(
        nodes == 1 or "MASTER_ADDR" in os.environ,
        "several nodes need MASTER_ADDR, the address of node 0, and may set MASTER_PORT",
    )
    present = len(_gpus(arguments) or range(torch.cuda.device_count()))
    require(not 0 < present < count, f"--gpus is {count}, but only {present} can be used")


def _gpus(arguments: argparse.Namespace) -> list[int] | None:
    return None if arguments.GPU_ids is None else gpu_ids(arguments.GPU_ids, "--GPU_ids")


def _launched(
    arguments: argparse.Namespace, values: Mapping[str, Any], others: list[str]
) -> list[str]:
    """Return `values` as flags, then `others`. If a launch is asked for, replace this process."""
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value is not None
    ] + others
    nodes, count = arguments.nodes or 1, arguments.gpus or 1
    if nodes * count > 1 or arguments.GPU_ids is not None:
        relaunch(flags, _gpus(arguments), count, nodes, arguments.node_rank or 0)
    return flags
