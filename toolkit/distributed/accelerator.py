"""Making the Accelerator for a config, with its precision and its DDP options."""

import atexit
import os
import sys
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    InitProcessGroupKwargs,
    parse_flag_from_env,
)

from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.distributed import processes
from toolkit.distributed.launching import (
    check_connected,
    check_launch,
    launched_processes,
    start_dropped_processes,
)
from toolkit.distributed.processes import best_device, has_fast_bf16
from toolkit.errors import require


def _precision(config: RunConfig, device: torch.device) -> str:
    if config.precision != "auto":
        require(
            device.type == "cuda" or config.precision != "fp16",
            "--precision fp16 needs a CUDA GPU; use bf16 or fp32",
        )
        return config.precision
    if config.plain:
        return "fp32"
    # The launcher reports an unset precision as "no", so "no" leaves the choice to us.
    profile = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if profile == "fp16" and device.type != "cuda":
        logger.warning("the launch profile asks for fp16, which needs a CUDA GPU; leaving it out")
    elif profile in ("fp16", "bf16"):
        return profile
    gains = device.type != "cpu" or config.gains_from_cpu_bf16
    return "bf16" if gains and has_fast_bf16(device) else "fp32"


def forget_accelerate_state() -> None:
    """Let the next Accelerator choose its own precision. Those that exist keep their state.

    `notebook_launcher` also refuses to start while any such state is set.
    """
    AcceleratorState._shared_state = {}


def make_accelerator(
    config: RunConfig,
    accelerator_options: Mapping[str, Any] | None = None,
    ddp_options: Mapping[str, Any] | None = None,
) -> Accelerator:
    """Make the Accelerator for `config`.

    A later stage or a notebook may make another, with other settings.

    Args:
        config: The run's settings.
        accelerator_options: Arguments of `Accelerator`, which win over ours. Each of its
            `kwargs_handlers` replaces ours of the same class.
        ddp_options: Fields of `DistributedDataParallelKwargs`, which win over ours.
    """
    options = dict(accelerator_options or {})
    kind = "cpu" if options.get("cpu") else best_device().type
    _check_sharding(options, kind)
    if processes.is_launched():
        processes.die_with_parent()
    was_distributed = dist.is_initialized()
    timeout = timedelta(minutes=config.timeout_minutes)
    if not was_distributed:
        if kind != "cuda":
            start_dropped_processes()
        check_launch(kind)
        if is_notebook_worker():
            connect_notebook_worker(kind, timeout)
        elif launched_processes() > 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
            _connect(kind, timeout, "attempt")
        PartialState._shared_state = {}  # A notebook's may have come through the fork.
    # Looking for unused parameters also stops DDP from rearranging its buckets after the first
    # step, which would change the order of a sum, and so the bits, after a resume.
    ddp = {"find_unused_parameters": True, "broadcast_buffers": False, **(ddp_options or {})}
    warnings.filterwarnings("ignore", message=".*broadcast_buffers.*")
    handlers = [
        DistributedDataParallelKwargs(**ddp),
        AutocastKwargs(cache_enabled=False),
        InitProcessGroupKwargs(timeout=timeout),
        *(options.pop("kwargs_handlers", None) or ()),
    ]
    defaults = {
        "cpu": kind == "cpu",
        "mixed_precision": _precision(config, torch.device(kind)).replace("fp32", "no"),
        "gradient_accumulation_plugin": GradientAccumulationPlugin(num_steps=config.accumulate),
        "kwargs_handlers": list({type(handler): handler for handler in handlers}.values()),
    }
    if "dynamo_plugin" not in options:
        defaults["dynamo_backend"] = "no"  # A profile's would compile networks whole.
    forget_accelerate_state()
    has_own_policy = getattr(options.get("fsdp_plugin"), "mixed_precision_policy", None)
    accelerator = Accelerator(**defaults | options)
    if uses_fsdp() and not has_own_policy:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        # Accelerate's policy casts weights, inputs and gradient sums to bf16. We autocast instead.
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        accelerator.state.fsdp_plugin.mixed_precision_policy = policy
    if dist.is_initialized() and not was_distributed:
        atexit.register(_leave_process_group)
    check_connected(accelerator.num_processes)
    return accelerator


def uses_fsdp() -> bool:
    """Tell whether the latest Accelerator shards the networks that it prepares."""
    return AcceleratorState._shared_state.get("distributed_type") == DistributedType.FSDP


def _check_sharding(options: Mapping[str, Any], kind: str) -> None:
    """Admit only FSDP2 on launched GPU processes. Elsewhere Accelerate silently drops sharding."""

    def is_asked_for(name: str) -> bool:
        in_profile = parse_flag_from_env(f"ACCELERATE_USE_{name.upper()}")
        return bool(in_profile or options.get(f"{name}_plugin") or options.get(f"{name}_plugins"))

    for name in ("DeepSpeed", "Megatron_LM"):
        require(
            not is_asked_for(name.lower()),
            f"the launch asks for {name}, which is not supported; choose MULTI_GPU, or FSDP with "
            "`fsdp_version: 2`",
        )
    if not is_asked_for("fsdp"):
        return
    plugin = options.get("fsdp_plugin")
    require(
        str(plugin.fsdp_version if plugin else os.environ.get("FSDP_VERSION")) == "2",
        "the launch asks for FSDP1, which is not supported; set `fsdp_version: 2`",
    )
    require(
        kind == "cuda" and "LOCAL_RANK" in os.environ,
        "the launch asks for FSDP, which needs CUDA GPUs and `accelerate launch`. Here nothing "
        "would be sharded; choose a profile without FSDP",
    )


def _leave_process_group() -> None:
    # Under NCCL, leaving is a collective. A process that has failed would wait in it for the
    # others, which wait for it, and the launcher would never hear of the failure.
    has_failed = hasattr(sys, "last_value")
    if dist.is_initialized() and not (has_failed and "nccl" in dist.get_backend()):
        dist.destroy_process_group()


def _is_launching() -> bool:
    return "NPROC" in os.environ and "NODE_RANK" in os.environ


def is_notebook_worker() -> bool:
    """Tell whether `notebook_launcher` forked this process.

    OpenMP hangs there on several threads.
    """
    return _is_launching() and "TORCHELASTIC_ERROR_FILE" in os.environ


def connect_notebook_worker(kind: str, timeout: timedelta) -> None:
    """Join a worker to the others. `kind` is its type of device."""
    require(
        not (torch.cuda._is_in_bad_fork() and torch.cuda.device_count()),
        "this notebook has used the GPU, so its workers cannot. Restart the kernel, and call "
        "notebook_launcher before anything touches the GPU",
    )
    if os.environ["WORLD_SIZE"] != os.environ["LOCAL_WORLD_SIZE"]:
        return  # Several machines have no name for their launch in common.
    _connect(kind, timeout, Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2].name)


def _connect(kind: str, timeout: timedelta, launch: str) -> None:
    """Connect the processes under keys of their own.

    The store outlives a restart or an interrupted cell, with the dead workers' addresses.
    """
    store, rank, count = next(dist.rendezvous("env://"))
    prefix = f"{launch}-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    backend, own_store = "nccl" if kind == "cuda" else "gloo", dist.PrefixStore(prefix, store)
    dist.init_process_group(backend, store=own_store, rank=rank, world_size=count, timeout=timeout)


def _after_fork() -> None:
    # This cannot wait, because a recipe may compute before it opens its run.
    if _is_launching():
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_after_fork)
