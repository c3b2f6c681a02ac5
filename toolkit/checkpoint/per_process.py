"""State that differs between processes, such as a queue or a replay buffer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from toolkit.checkpoint.plain_state import on_host
from toolkit.console import logger
from toolkit.distributed import processes
from toolkit.errors import require


@dataclass(frozen=True)
class PerProcess:
    """For `run.resume`: an object of which each process saves and restores its own.

    Args:
        stateful: Has `state_dict` and `load_state_dict`.
        redistribute: `redistribute(states, rank, world_size)` makes this process's state from
            those that another number of processes saved. Without it, such a resume is refused.

    Example:
        run.resume(model=model, optimizer=optimizer, replay=PerProcess(replay_buffer))
    """

    stateful: Any
    redistribute: Callable[[list[Any], int, int], Any] | None = None


def gather_states(state: Any, name: str) -> list[Any]:
    """On the main process, every process's `state`, by rank. All must call it."""
    if processes.world_size() == 1:
        return [state]
    states = [None] * processes.world_size() if processes.rank() == 0 else None
    dist.gather_object(state, states)
    return on_host(states or [], name)


def state_for_this_process(states: list[Any], name: str, declared: PerProcess | None) -> Any:
    rank, count = processes.rank(), processes.world_size()
    if len(states) == count:
        return states[rank]
    if declared and declared.redistribute:
        return declared.redistribute(states, rank, count)
    cause = f"{name} was saved per process, by {len(states)}, and this launch has {count}"
    require(not declared, f"{cause}. Resume on {len(states)}, or give PerProcess a redistribute=")
    logger.warning(
        f"{cause}, so all take the first one's. PerProcess(..., redistribute=) can share it out"
    )
    return states[0]
