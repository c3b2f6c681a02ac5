"""What the speed test runs for each recipe: its own networks and `update`, on made-up inputs.

Each of the `RECIPES` has a module of its name here, with:

    Config                        the recipe's settings
    inference(run, batch_size)    a `Workload` for using the model
    training(run, batch_size)     a `Workload` for one real update
    IN_USE                        how users' inference runs, if not as in the `IN_USE` below

`batch_size` is this process's share. The `run` is never entered, so it writes no folder.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from accelerate.utils import send_to_device
from torch import nn
from torch.optim import Optimizer

from toolkit import Run

RECIPES = ("ftr", "tsr", "ssu", "tracker", "policy", "segmentation")
IN_USE = {"precision": "fp32", "compile": False}


@dataclass(frozen=True)
class Workload:
    """A step to time, and what the report says about it."""

    step: Callable[[], object]
    model: nn.Module
    """Every network that the step uses."""
    parts: Mapping[str, nn.Module]
    sample: str
    """What one sample is, in a few words."""
    optimizers: Sequence[Optimizer] = ()
    samples: int | None = None
    """The samples in this process's step, if that is not its share of `batch_size`."""


def prepared_update(
    run: Run, update: Callable, network: nn.Module, optimizer: Optimizer, batch: dict, *rest: object
) -> Callable[[], object]:
    """Set up `update(model, optimizer, batch, accelerator, *rest)` as a recipe's loop does."""
    model, optimizer = run.prepare(network, optimizer)
    step, batch = run.performance.graph(update, optimizer), send_to_device(batch, run.device)
    return partial(step, model, optimizer, batch, run.accelerator, *rest)
