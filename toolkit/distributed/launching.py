"""Starting a launch from a recipe's own flags, and refusing one that would silently go wrong."""

import os
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from toolkit.errors import require

_SEVERAL_CPUS = (
    "For several CPU processes, add -d COUNT to the recipe's flags, or launch with "
    "--config_file accelerate_configs/cpu_multi.yaml: a profile needs `distributed_type: "
    "MULTI_GPU` even without GPUs"
)
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def launched_processes() -> int:
    """Count the launcher's processes from the environment, which needs no Accelerator."""
    return int(next(filter(None, map(os.environ.get, ("WORLD_SIZE", *_MPI_SIZES))), 1))


def gpu_ids(text: str, name: str) -> list[int]:
    """Return the visible GPUs that `text` lists, or none for `cpu`.

    An error calls the setting `name`.
    """
    words = [word for word in re.split(r"[\s,;]+", text.lower().strip("[]")) if word]
    if words == ["cpu"]:
        return []
    require("cpu" not in words, f"{name} mixes the CPU with GPUs; choose one or the other")
    require(
        words and all(re.fullmatch(r"-?\d+", word) for word in words),
        f"{name} must look like 0,1 or cpu, not {text!r}",
    )
    ids, present = list(map(int, words)), torch.cuda.device_count()
    require(min(ids) >= 0, f"{name} names GPU {min(ids)}, but ids start at 0; the CPU is `cpu`")
    require(len(set(ids)) == len(ids), f"{name} names a GPU twice")
    advice = "" if present else "; leave it out to use the CPU"
    require(max(ids) < present, f"{name} names GPU {max(ids)}, but there are {present}{advice}")
    return ids


def use_shorthands(gpu: str | None, processes: str | None, flags: Sequence[str]) -> None:
    """Act on `-g` and `-d`, by replacing this process with the launch that they stand for."""
    if launched_processes() > 1:
        require(gpu is None, "under a launcher, choose GPUs with its --gpu_ids instead of -g")
        require(
            processes in ("", str(launched_processes())),
            f"-d {processes} was given, but the launcher started {launched_processes()} processes",
        )
        return
    ids = None if gpu is None else gpu_ids(gpu, "--gpu")
    present = torch.cuda.device_count() if ids is None else len(ids)
    require(
        not processes or (processes.isdecimal() and int(processes)),
        f"--dist takes a number of processes, not {processes!r}",
    )
    count = int(processes or present or (1 if processes is None else 2))
    require(not 0 < present < count, f"--dist asks for {count} GPUs, but {present} can be used")
    relaunch(flags, ids, count)


def relaunch(
    flags: Sequence[str], ids: list[int] | None, count: int, nodes: int = 1, node: int = 0
) -> NoReturn:
    """Replace this process with a launch of the same program.

    Args:
        flags: The program's flags.
        ids: The GPUs to use: None for all that are visible, and [] for the CPU.
        count: Processes per machine.
        nodes: How many machines.
        node: This machine's rank.
    """
    if ids is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        chosen = (visible[gpu] if any(visible) else str(gpu) for gpu in ids)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    if ids == []:
        os.environ["ACCELERATE_USE_CPU"] = "true"
    module = getattr(sys.modules["__main__"], "__spec__", None)
    command = ["-m", module.name] if module else [sys.argv[0]]
    if count * nodes > 1:
        options = {
            "num_processes": count * nodes,
            "num_machines": nodes,
            "machine_rank": node,
            "main_process_ip": os.environ.get("MASTER_ADDR", "127.0.0.1"),
            "main_process_port": os.environ.get("MASTER_PORT", 29500) if nodes > 1 else free_port(),
            "gpu_ids": "all",
            "mixed_precision": os.environ.get("ACCELERATE_MIXED_PRECISION", "no"),
            "dynamo_backend": "no",
        }
        launcher = ["-m", "toolkit.distributed.launcher", "--multi_gpu", "--same_network"]
        command = [*launcher, *(f"--{key}={value}" for key, value in options.items()), *command]
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, *command, *flags])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check_launch(kind: str) -> None:
    """Refuse a launch that would hang or train wrongly, before its processes connect.

    Args:
        kind: This process's type of device.
    """
    problems, kinds = [_device_problem(kind)], {kind}
    count = launched_processes()
    if count == 1:
        require(
            not _launcher_dropped_processes(),
            f"several processes were asked for, but Accelerate started one. {_SEVERAL_CPUS}",
        )
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
        require(
            tasks == "1",
            f"srun started {tasks} copies that would each train alone. Start one launcher a node, "
            "as accelerate_configs/slurm.sh does. If they are meant to be separate runs, unset "
            "SLURM_STEP_NUM_TASKS",
        )
    elif count > int(os.environ.get("LOCAL_WORLD_SIZE", count)) and not dist.is_initialized():
        reports = [report.split(":", 1) for report in _exchange(f"{kind}:{problems[0]}")]
        kinds, problems = {kind for kind, _ in reports}, [problem for _, problem in reports]
    require(not any(problems), max(problems, key=len))
    require(
        len(kinds) == 1,
        f"the machines would mix {' and '.join(sorted(kinds))} processes. Give each a GPU, or set "
        "CUDA_VISIBLE_DEVICES= on all of them",
    )


def start_dropped_processes() -> None:
    """Replace this process with the whole launch, if Accelerate started one CPU process of several.

    Without MPI it does that for a MULTI_CPU profile and for `--cpu`, and passes on no count.
    """
    if launched_processes() > 1 or not _launcher_dropped_processes():
        return
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    words = psutil.Process(os.getppid()).cmdline()
    start = next((n for n, word in enumerate(words) if word.endswith(("launch", "launch.py"))), 0)
    if not start:
        return
    asked = launch_command_parser().parse_args(words[start + 1 :])
    has_profile = asked.config_file or (Path(default_config_file).is_file() and not asked.cpu)
    profile = load_config_from_file(asked.config_file) if has_profile else None

    def setting(name: str, default: int) -> int:
        values = (getattr(source, name, None) for source in (asked, profile))
        return int(next((value for value in values if value is not None), default))

    nodes = setting("num_machines", 1)
    os.environ.pop("KMP_AFFINITY", None)  # It would bind every process to the same cores.
    count = max(setting("num_processes", nodes) // nodes, 1)
    if count * nodes > 1:
        relaunch(asked.training_script_args, [], count, nodes, setting("machine_rank", 0))


def _launcher_dropped_processes() -> bool:
    """Tell whether Accelerate dropped all processes but one, which has MASTER_ADDR but no RANK."""
    if "MASTER_ADDR" not in os.environ or "RANK" in os.environ:
        return False
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid()).environ()
        return "ACCELERATE_DYNAMO_MODE" in os.environ and "MASTER_ADDR" not in parent
    return False


def _device_problem(kind: str) -> str:
    """Describe a GPU that is named but missing.

    CUDA would hide it, and Accelerate would double up on the others.
    """
    present, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    host, local = socket.gethostname(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if named != "-1" and re.fullmatch(r"-?\d+(,-?\d+)*", named) and present <= named.count(","):
        return (
            f"CUDA_VISIBLE_DEVICES (or the launcher's gpu_ids) is {named}, but {host} has only "
            f"{present} of those GPUs. Ids start at 0; leave it empty to use the CPU"
        )
    if kind == "cuda" and local > present:
        return (
            f"{local} processes were started on {host}, which has {present} GPUs. Lower "
            "--num_processes, or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    return ""


_stores: list[dist.Store] = []


def _exchange(message: str) -> list[str]:
    """Gather every process's message through the store.

    Gloo and NCCL cannot talk to each other.
    """
    store, rank, count = next(dist.rendezvous("env://"))
    _stores.append(store)  # It may be the server, which the others still need.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store.set(f"steadyloop/{attempt}/{rank}", message)
    return [store.get(f"steadyloop/{attempt}/{other}").decode() for other in range(count)]


def check_connected(connected: int) -> None:
    require(
        connected == launched_processes(),
        f"{launched_processes()} processes were launched, but they are not connected. "
        + _SEVERAL_CPUS,
    )
