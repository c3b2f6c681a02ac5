"""An optimiser's state, loaded for this launch's kernels and sharding."""

from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint import migrations
from toolkit.checkpoint.shards import is_sharded, laid_out_like, read_shards
from toolkit.checkpoint.weights import Weights
from toolkit.errors import require

# Optimiser options that depend on this launch's device, so a checkpoint must not restore them.
_KERNEL_OPTIONS = ("capturable", "foreach", "fused")
_SHARDED = ".sharded"
_GROUPS = ".groups"


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load the state dict `saved` into `optimizer`, keeping this launch's choice of kernels."""
    saved = migrations.optimizer_state(saved, optimizer)
    before, now = group_sizes(saved["param_groups"]), group_sizes(optimizer.param_groups)
    require(
        before == now,
        f"an optimiser was saved with groups of {before} parameters, and now has {now}. Build it "
        "as before, from networks that run.resume is given, or start a new run with --init",
    )
    for group, current in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        group.update(
            {key: current[key] for key in _KERNEL_OPTIONS if key in current}, lr=float(group["lr"])
        )
    optimizer.load_state_dict(saved)
    # Fused kernels need each moment laid out in memory like its parameter.
    for parameter, moments in optimizer.state.items():
        for key, moment in moments.items():
            if torch.is_tensor(moment) and moment.ndim and moment.shape == parameter.shape:
                moments[key] = torch.empty_like(parameter).copy_(laid_out_like(moment, parameter))


def group_sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def with_group_names(
    state: dict[str, Any], optimizer: torch.optim.Optimizer, parameters: Weights
) -> dict[str, Any]:
    """Add to `state` which of the named `parameters` each group holds, for `regroup`."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    groups = [[names.get(id(one)) for one in group["params"]] for group in optimizer.param_groups]
    return {**state, _GROUPS: groups}


def regroup(optimizer: torch.optim.Optimizer, saved: dict[str, Any], parameters: Weights) -> None:
    """Give `optimizer` the groups and parameters that the loop had added when it saved."""
    groups = optimizer.param_groups
    for number, names in enumerate(saved.pop(_GROUPS, ())):
        if not parameters.keys() >= set(names):
            continue
        if number < len(groups):
            groups[number]["params"] = [parameters[key] for key in names]
        else:
            optimizer.add_param_group({"params": [parameters[key] for key in names]})


def take_shards(state: dict[str, Any], name: str, shards: Weights) -> dict[str, Any]:
    """Move the sharded moments of `state` into `shards`, and return the rest."""
    taken = [
        (index, key)
        for index, moments in state.get("state", {}).items()
        if isinstance(moments, dict)
        for key, moment in moments.items()
        if is_sharded(moment)
    ]
    if not taken:
        return state
    kept = {index: dict(moments) for index, moments in state["state"].items()}
    for index, key in taken:
        shards[f"{name}/{index}/{key}"] = kept[index].pop(key)
    return {**state, "state": kept, _SHARDED: taken}


def with_shards(
    state: dict[str, Any], name: str, optimizer: torch.optim.Optimizer, checkpoint: Path
) -> dict[str, Any]:
    """Put back the moments that `take_shards` took, sharded like this launch's parameters."""
    parameters = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))
    places = {f"{name}/{index}/{key}": (index, key) for index, key in state.pop(_SHARDED, ())}
    models = {place: parameters.get(index) for place, (index, _) in places.items()}
    for place, moment in read_shards(checkpoint, models).items():
        index, key = places[place]
        state["state"][index][key] = moment
    return state
