"""What several processes add to a step, in operators: on a GPU, each is a launch to wait for."""

import importlib
import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed import Bench, Row, quiet
from recipes.speed_test import prepared
from tests.batch_norm_kernels import fused_on_the_cpu
from toolkit import load_config
from toolkit.performance import Performance

_PROCESSES, _SHARE = 8, 2
# The papers' networks on small inputs, which take the same operators.
_STEPS = {
    "LaMa": ("ftr", {"config": "lama", "size": 64, "losses.perceptual_network": "ade20k"}),
    "S-Tiny": ("tracker", {"config": "s_tiny", "model.search_size": 64, "model.template_size": 48}),
}


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.by_namespace: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.by_namespace[func.namespace] += 1
        return func(*args, **(kwargs or {}))


def _leave_out_gradient_all_reduces() -> None:
    """They overlap with the backward pass, and the stand-in group cannot make them."""
    build = DistributedDataParallel.__init__

    def build_with_hook(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        build(model, *args, **kwargs)
        model.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = build_with_hook


def _count(name: str, settings: dict[str, Any], processes: int) -> tuple[int, int]:
    """The operators and blocking all-reduces in one process's step, in the forms that a GPU takes.

    It runs on the CPU, with stand-ins for the other processes and for CUDA's batch norm kernels.
    """
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if processes > 1:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
        dist.init_process_group("fake", rank=0, world_size=processes, store=FakeStore())
        _leave_out_gradient_all_reduces()
    Performance.targets_gpu = True
    recipe = importlib.import_module(f"recipes.workloads.{name}")
    fixed = {"batch_size": _SHARE * processes, "graphs": False, "precision": "fp32", "threads": 1}
    config = load_config(recipe.Config, **settings, **fixed)
    with quiet(), fused_on_the_cpu(), prepared(recipe, config, _SHARE, True) as (workload, _):
        workload.step()
        with _Operators() as operators:
            workload.step()
    return operators.by_namespace.total(), operators.by_namespace["c10d"]


def operators(_: Bench) -> Iterator[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    for title, (name, settings) in _STEPS.items():
        cases = (
            (settings, 1),
            (settings, _PROCESSES),
            (settings | {"sync_batch_norm": False}, _PROCESSES),
        )
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            (alone, _), *shared = (pool.submit(_count, name, *case).result() for case in cases)
        synced, local = (f"{count:,} with {reduces} all-reduces" for count, reduces in shared)
        yield Row(
            f"Operators in {title}'s step on {_PROCESSES} processes",
            f"{synced}, against {alone:,} on one: {shared[0][0] / alone:.2f}×; unsynced, {local}",
            "under 2×",
            shared[0][0] < 2 * alone,
        )
