"""ZITS's launch flags, which become an Accelerate launch."""

import argparse
import json
import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from toolkit import processes
from toolkit.errors import require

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


def check_launch(given: argparse.Namespace) -> None:
    asked = [flag for flag in LAUNCH_FLAGS if vars(given)[flag[2:]] not in (None, False)]
    require(
        not (asked and processes.is_launched()),
        f"{' and '.join(asked)} start the processes themselves: run this with plain `python`, "
        "or leave them out under a launcher",
    )
    nodes, count = (1 if one is None else one for one in (given.nodes, given.gpus))
    require(nodes >= 1 and count >= 1, "--nodes and --gpus must be at least 1")
    require(0 <= (given.node_rank or 0) < nodes, f"--node_rank must be from 0 to {nodes - 1}")
    require(
        nodes == 1 or "MASTER_ADDR" in os.environ,
        "several nodes need MASTER_ADDR, the address of node 0, and may set MASTER_PORT",
    )
    present = torch.cuda.device_count()
    if given.GPU_ids is not None:
        require(re.fullmatch(r"\d+(,\d+)*", given.GPU_ids), "--GPU_ids must look like 0,1")
        ids = set(map(int, given.GPU_ids.split(",")))
        advice = "" if present else "; leave it out to train on CPU processes"
        require(
            max(ids) < present, f"--GPU_ids names GPU {max(ids)}, but there are {present}{advice}"
        )
        present = len(ids)
    require(not 0 < present < count, f"--gpus is {count}, but only {present} can be used")


def launch_if_several(given: argparse.Namespace, script: str, flags: list[str]) -> None:
    """Replace this process with a launcher, unless it can do the work alone."""
    if given.GPU_ids is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = given.GPU_ids
    nodes, count = given.nodes or 1, given.gpus or 1
    if nodes * count == 1:
        return
    port = os.environ.get("MASTER_PORT") or (_free_port() if nodes == 1 else 29500)
    options = {
        "num_processes": nodes * count,
        "num_machines": nodes,
        "machine_rank": given.node_rank or 0,
        "main_process_ip": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        "main_process_port": port,
        "gpu_ids": given.GPU_ids or "all",
        "mixed_precision": "no",
        "dynamo_backend": "no",
    }
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--same_network"]
    sys.stdout.flush()
    os.execv(sys.executable, [*launcher, *as_flags(options), script, *flags])


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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
