"""Everything that a checkpoint holds, and how it gets there and back."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from toolkit.checkpoint.discovery import checkpoint_name
from toolkit.checkpoint.freezing import changed_switches, read_switches, set_switches
from toolkit.checkpoint.optimizers import (
    group_sizes,
    load_optimizer,
    regroup,
    take_shards,
    with_group_names,
    with_shards,
)
from toolkit.checkpoint.plain_state import on_host, read_state
from toolkit.checkpoint.schedulers import load_scheduler, torch_scheduler
from toolkit.checkpoint.shards import SHARDS, is_sharded, write_shards
from toolkit.checkpoint.storage import PARTIAL_PREFIX, atomic_checkpoint, verify
from toolkit.checkpoint.weights import Network, TrainableOnly, Weights, copy_to_host, to_safetensors
from toolkit.clock import Clock
from toolkit.config.loading import CONFIG_FILE
from toolkit.data.fingerprints import content_digest
from toolkit.distributed import processes
from toolkit.ema import RUNNING_STATISTICS
from toolkit.errors import Diverged, UserError, require

STATE_FILE = "state.pt"
_PER_PROCESS = ".per_process"
_SWITCHES = ".switches"


@dataclass
class Snapshot:
    weights: dict[str, Weights] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    layouts: dict[str, dict[str, Any]] = field(default_factory=dict)
    shards: Weights = field(default_factory=dict)
    """Not copies, so `stage_shards` must write them before training goes on."""

    def stage_shards(self, folder: Path, step: int) -> None:
        """Write any sharded tensors beside `folder`, for `write` to move in. All must call it."""
        if self.shards:
            local = {key: tensor.to_local() for key, tensor in self.shards.items()}  # type: ignore[attr-defined]
            processes.on_all_processes(lambda: _require_finite(local, "", step))
            processes.on_main_process(lambda: shutil.rmtree(_staged(folder), ignore_errors=True))
            write_shards(self.shards, _staged(folder))

    def write(self, folder: Path, config: str | None, manifest: dict[str, Any]) -> None:
        for name, weights in self.weights.items():
            _require_finite(weights, f"{name}.", manifest["step"])
        try:
            with atomic_checkpoint(folder, manifest) as partial:
                for name, weights in self.weights.items():
                    content = to_safetensors(weights, self.layouts.get(name))
                    (partial / f"{name}.safetensors").write_bytes(content)
                if self.shards:
                    _staged(folder).rename(partial / SHARDS)
                with (partial / STATE_FILE).open("wb") as file:
                    torch.save(self.state, file)
                if config:
                    (partial / CONFIG_FILE).write_text(config, encoding="utf-8")
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"could not save {folder}: {cause}. Earlier checkpoints are intact"
            ) from None


def _staged(folder: Path) -> Path:
    return folder.with_name(f"{PARTIAL_PREFIX}{folder.name}-{SHARDS}")


def _require_finite(weights: Weights, prefix: str, step: int) -> None:
    for key, tensor in weights.items():
        # Integer buffers cannot be NaN, and -inf is a fair value for a fixed mask.
        is_float = torch.is_tensor(tensor) and tensor.is_floating_point()
        if is_float and (tensor.isnan() | tensor.isposinf()).any():
            raise Diverged(
                f"{prefix}{key} is not finite at step {step}, so it was not saved. "
                "Earlier checkpoints are intact, and --skip_bad_steps N goes past such steps"
            )


class TrainingState:
    """Named networks, and other objects with `state_dict` and `load_state_dict`.

    Each network gets its own safetensors file. Parameters and optimisers are taken to be the same
    on all processes. Buffers and other objects are compared, and saved per process if they differ.
    Every process must make the same calls.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._networks: dict[str, Network] = {}
        self.others: dict[str, Any] = {}
        self._declared: dict[str, PerProcess] = {}
        for name, value in objects.items():
            if isinstance(value, nn.Module | TrainableOnly):
                self._networks[name] = Network(value)
            elif isinstance(value, PerProcess):
                self._declared[name], self.others[name] = value, value.stateful
            elif value is not None:
                self.others[name] = value
        for name, stateful in self.others.items():
            require(
                hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict"),
                f"{name} cannot be saved: a {type(stateful).__name__} has no state_dict and "
                "load_state_dict",
            )
        self.modules = {name: network.module for name, network in self._networks.items()}
        self._compared = [
            name
            for name, stateful in self.others.items()
            if name in self._declared or not isinstance(stateful, torch.optim.Optimizer)
        ]
        self._unclaimed: dict[str, Any] = {}
        self._initial_switches = {name: read_switches(net) for name, net in self._networks.items()}
        self._initial_groups = {
            name: group_sizes(stateful.param_groups)
            for name, stateful in self.others.items()
            if isinstance(stateful, torch.optim.Optimizer)
        }

    def forget_set_up(self) -> None:
        """Save all that is frozen and all groups, where the state at set-up is not known."""
        self._initial_groups.clear()
        self._initial_switches.clear()

    def _parameters(self) -> Weights:
        return {
            f"{name}/{key}": parameter
            for name, network in self._networks.items()
            for key, parameter in network.parameters().items()
        }

    def holds(self, stateful: Any) -> bool:
        return any(stateful is other for other in self.others.values())

    def add(self, name: str, stateful: Any) -> None:
        """Add an object after `load`, and give it its saved state if there is one."""
        self.others[name] = stateful
        if name in self._unclaimed:
            _load_other(stateful, self._unclaimed.pop(name))

    def check(self) -> None:
        """Refuse state that could not be saved, without waiting for the first save."""
        self._copy({name: self.others[name].state_dict() for name in self._compared})
        for network in self._networks.values():
            state = network.buffers()
            self._copy({key: state[key] for key in state if not torch.is_tensor(state[key])})

    def snapshot(self) -> Snapshot:
        """Copy the state to the host, where training cannot change it.

        Only rank 0's copy is whole.
        """
        snapshot, is_main = Snapshot(), processes.rank() == 0
        for name, network in self._networks.items():
            tensors, snapshot.layouts[name] = network.to_save()
            whole = {key: tensor for key, tensor in tensors.items() if not is_sharded(tensor)}
            snapshot.shards |= {
                f"{name}/{key}": tensors[key] for key in tensors if key not in whole
            }
            if is_main:
                snapshot.weights[name] = copy_to_host(whole)
        states = {name: stateful.state_dict() for name, stateful in self.others.items()}
        for name, stateful in self.others.items():
            if isinstance(stateful, torch.optim.Optimizer):
                states[name] = take_shards(states[name], name, snapshot.shards)
                if group_sizes(stateful.param_groups) != self._initial_groups.get(name):
                    states[name] = with_group_names(states[name], stateful, self._parameters())
        snapshot.state = self._copy(
            {name: state for name, state in states.items() if is_main or name in self._compared}
        )
        if per_process := self._per_process(snapshot.state):
            snapshot.state[_PER_PROCESS] = per_process
        for name, network in self._networks.items():
            if changed := changed_switches(network, self._initial_switches.get(name, {})):
                snapshot.state.setdefault(_SWITCHES, {})[name] = changed
        return snapshot

    def _copy(self, states: dict[str, Any]) -> dict[str, Any]:
        copies: dict[str, Any] = {}
        processes.on_all_processes(
            lambda: copies.update({name: on_host(state, name) for name, state in states.items()})
        )
        return copies

    def _per_process(self, states: dict[str, Any]) -> dict[str, list[Any]]:
        local = {name: states[name] for name in self._compared}
        differing = set(self._declared)
        if processes.world_size() > 1:
            local |= {name: copy_to_host(net.buffers()) for name, net in self._networks.items()}
            # An object that gathers its own state may return nothing on the other processes.
            digests = {
                name: content_digest(state)
                for name, state in local.items()
                if name not in differing and not _is_nothing(state)
            }
            main, *others = processes.all_gather(digests)
            differing |= {name for part in others for name in part if part[name] != main.get(name)}
        return {name: gather_states(local[name], name) for name in sorted(differing)}

    def load_weights(self, folder: Path, buffers: Mapping[str, Weights] | None = None) -> None:
        for name, network in self._networks.items():
            path = folder / f"{name}.safetensors"
            require(path.is_file(), f"{folder} holds no {name} weights")
            network.load(path, (buffers or {}).get(name), is_own=True)

    def load(self, folder: Path) -> None:
        require(
            (folder / STATE_FILE).is_file(),
            f"{folder} holds weights but no training state; start from it with --init",
        )
        saved = read_state(folder / STATE_FILE)
        per_process = {name: [saved[name]] for name in self._declared if name in saved}
        for name, states in (per_process | saved.pop(_PER_PROCESS, {})).items():
            if name in self._networks:
                saved[name] = _buffers_for_this_process(states, name)
            else:
                saved[name] = _state_for_this_process(states, name, self._declared.get(name))
        self.load_weights(folder, saved)
        for name, network in self._networks.items():
            set_switches(network, saved.get(_SWITCHES, {}).get(name, {}))
        self._unclaimed = {name: state for name, state in saved.items() if name not in self.others}
        # A scheduler comes after its optimiser, whose learning rate it may set.
        for name in sorted(self.others, key=lambda name: bool(torch_scheduler(self.others[name]))):
            stateful = self.others[name]
            if name == "scaler" and name not in saved:
                continue  # The precision changed to fp16.
            require(name in saved, f"{folder} holds no state for {name}")
            if isinstance(stateful, torch.optim.Optimizer):
                regroup(stateful, saved[name], self._parameters())
                load_optimizer(stateful, with_shards(saved[name], name, stateful, folder))
            else:
                _load_other(stateful, saved[name])


def _load_other(stateful: Any, state: Any) -> None:
    if scheduler := torch_scheduler(stateful):
        load_scheduler(scheduler, state)
    else:
        stateful.load_state_dict(state)


def _is_nothing(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and not state)


@dataclass(frozen=True)
class PerProcess:
    """An object, for `run.resume`, of which each process saves and restores its own.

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
    """Gather every process's `state` on the main process, by rank. Every process must call it."""
    if processes.world_size() == 1:
        return [state]
    states = [None] * processes.world_size() if processes.rank() == 0 else None
    dist.gather_object(state, states)
    return on_host(states or [], name)


def _state_for_this_process(states: list[Any], name: str, declared: PerProcess | None) -> Any:
    rank, count = processes.rank(), processes.world_size()
    if len(states) == count:
        return states[rank]
    if declared and declared.redistribute:
        return declared.redistribute(states, rank, count)
    raise UserError(
        f"{name} was saved per process, by {len(states)}, and this launch has {count}. Resume on "
        f"{len(states)}, or share it out with run.resume({name}=PerProcess(..., redistribute=))"
    )


def _buffers_for_this_process(states: list[Weights], name: str) -> Weights:
    if len(states) == processes.world_size():
        return states[processes.rank()]
    # Each process's running statistics estimate the same thing, so the first one's serve for all.
    for key in (key for key in states[0] if not key.endswith(RUNNING_STATISTICS)):
        require(
            len({content_digest(state.get(key)) for state in states}) == 1,
            f"{name}.{key} differs between the {len(states)} processes that saved it, and this "
            f"launch has {processes.world_size()}. Resume on {len(states)}, or start a new run "
            "from the first one's weights with --init",
        )
    return states[0]


def save_checkpoint(folder: str | Path, clock: Clock, /, **objects: Any) -> Path:
    """Write `folder/step-NNNNNNNN`, whole or not at all. Every process must call it.

    Args:
        folder: Where the checkpoints go. One of the same step is replaced, and none is pruned.
        clock: Saved too, and gives the step.
        **objects: As for `Run.resume`.
    """
    checkpoint = Path(folder) / checkpoint_name(clock.step)
    manifest = {"recipe": None, "step": clock.step, "clock": clock.state_dict(), "best": None}
    state = TrainingState(objects)
    state.forget_set_up()
    snapshot = state.snapshot()
    snapshot.stage_shards(checkpoint, clock.step)

    def write() -> None:
        shutil.rmtree(checkpoint, ignore_errors=True)
        snapshot.write(checkpoint, None, manifest)

    processes.on_main_process(write)
    return checkpoint


def load_checkpoint(checkpoint: str | Path, clock: Clock, /, **objects: Any) -> None:
    """Verify and restore what `save_checkpoint` or a `Run` saved. Every process must call it.

    Args:
        checkpoint: Its folder, as from `newest_checkpoint`.
        clock: Set to the checkpoint's step.
        **objects: What to restore, under the names that it was saved with.
    """
    manifest = processes.on_main_process(lambda: verify(Path(checkpoint)))
    TrainingState(objects).load(Path(checkpoint))
    clock.load_state_dict(manifest["clock"])
