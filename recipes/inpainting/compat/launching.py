"""ZITS's launch flags, which become an Accelerate launch."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from toolkit import distributed, require
from toolkit.distributed import gpu_ids, relaunch

LAUNCH_FLAGS = ("--nodes", "--gpus", "--GPU_ids", "--node_rank", "--DDP")


def has_flag(argv: Sequence[str], flags: Sequence[str]) -> bool:
    return any(word.partition("=")[0] in flags for word in argv)


def add_launch_flags(parser: argparse.ArgumentParser) -> None:
    for flag in ("--nodes", "--gpus", "--node_rank"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--GPU_ids")
    parser.add_argument("--DDP", action="store_true")


def as_flags(values: Mapping[str, Any]) -> list[str]:
    return [
        f"--{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in values.items()
        if value is not None
    ]


def check_launch(arguments: argparse.Namespace) -> None:
    asked = [flag for flag in LAUNCH_FLAGS if vars(arguments)[flag[2:]] not in (None, False)]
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


def launch_if_asked(arguments: argparse.Namespace, flags: list[str]) -> None:
    """Replace this process with a launch, unless it can do the work as it is."""
    nodes, count = arguments.nodes or 1, arguments.gpus or 1
    if nodes * count > 1 or arguments.GPU_ids is not None:
        relaunch(flags, _gpus(arguments), count, nodes, arguments.node_rank or 0)


def mask_shares(rates: Sequence[Any], name: str) -> list[float]:
    """ZITS's cumulative rates, as the share of each kind of mask."""
    try:
        ends = [float(rate) for rate in rates]
    except (TypeError, ValueError):
        ends = []
    require(
        len(ends) == 3 and 0 <= ends[0] <= ends[1] <= ends[2] == 1,
        f"{name} must be three rising numbers that end in 1, such as [0.4, 0.8, 1.0]",
    )
    return [round(high - low, 9) for low, high in zip([0, *ends], ends, strict=False)]
