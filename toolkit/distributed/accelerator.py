"""Making the Accelerator for a config, with its precision and its DDP options."""

import atexit
import os
import warnings

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import (
    AutocastKwargs,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
)

from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.distributed import processes
from toolkit.distributed.devices import (
    best_device,
    has_accelerator,
    has_fast_bf16,
)
from toolkit.distributed.launching import check_connected, check_launch
from toolkit.distributed.notebooks import connect_notebook_worker, is_notebook_worker
from toolkit.errors import require


def _precision(config: RunConfig) -> str:
    device = best_device()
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


def accelerate_state() -> dict:
    """The state that all of a process's Accelerators share, such as their precision."""
    return AcceleratorState._shared_state


def set_accelerate_state(state: dict) -> None:
    """Set the shared state for Accelerators yet to be made. Those that exist keep theirs."""
    AcceleratorState._shared_state = state


def make_accelerator(config: RunConfig) -> Accelerator:
    """May be called again in one process, with other settings: by a later stage, or a notebook."""
    if processes.is_launched():
        processes.die_with_parent()
    was_distributed = dist.is_initialized()
    if not was_distributed:
        check_launch(best_device().type)
        if is_notebook_worker():
            connect_notebook_worker(best_device().type)
        PartialState._shared_state = {}  # A notebook's may have come through the fork.
    precision = _precision(config)
    set_accelerate_state({})
    # Looking for unused parameters also stops DDP from rearranging its buckets after the first
    # step, which would change the order of a sum, and so the bits, after a resume.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    warnings.filterwarnings("ignore", message=".*broadcast_buffers.*")
    accelerator = Accelerator(
        cpu=not has_accelerator(),
        mixed_precision=precision.replace("fp32", "no"),
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=config.accumulate),
        kwargs_handlers=[ddp, AutocastKwargs(cache_enabled=False)],
        dynamo_backend="no",  # A profile's would compile each network whole, over our regions.
    )
    if dist.is_initialized() and not was_distributed:
        atexit.register(_leave_process_group)
    check_connected(accelerator.num_processes)
    sharded = accelerator.distributed_type.value
    require(
        sharded not in ("DEEPSPEED", "FSDP", "MEGATRON_LM"),
        f"the launch profile asks for {sharded}, and only DDP is supported; choose MULTI_GPU",
    )
    return accelerator


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
