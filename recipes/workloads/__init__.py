"""What the speed test runs for each recipe: its own networks and `update`, on made-up inputs.

Each of the `RECIPES` has a module of its name here, with:

    Config                        the recipe's settings
    IN_USE                        optional: how users' inference runs, where no flag says otherwise
    inference(run, batch_size)    a `Workload` for using the model
    training(run, batch_size)     a `Workload` for one real update

`batch_size` is this process's share. The `run` is never entered, so it writes no folder.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

RECIPES = ("ftr", "tsr", "ssu", "tracker", "policy", "segmentation")


@dataclass(frozen=True)
class Workload:
    step: Callable[[], object]
    model: "nn.Module"
    """Every network that the step uses."""
    parts: Mapping[str, "nn.Module"]
    sample: str
    """What one sample is, in a few words."""
    optimizers: Sequence["Optimizer"] = ()
    samples: int | None = None
    """How many this process's step takes, where that is not its share of `batch_size`."""
