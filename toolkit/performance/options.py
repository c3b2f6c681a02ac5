"""What is done only for speed, chosen from the device. `--plain` turns all of it off."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from itertools import chain
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from toolkit.config.run_config import RunConfig
from toolkit.distributed import processes
from toolkit.distributed.accelerator import uses_fsdp
from toolkit.distributed.processes import best_device, has_fast_bf16
from toolkit.performance.compiling import compile_with_fallback, compiler_works
from toolkit.performance.graphs import Graphed, GraphFailure

Function = TypeVar("Function", bound=Callable[..., Any])
Network = TypeVar("Network", bound=nn.Module)
# Compiling LaMa's step takes about as long as it saves in a thousand steps. Smaller ones save less.
MIN_STEPS_TO_COMPILE = 5000
_MOST_KEPT_GRAPHS = 4
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Performance:
    """The optimisations of a run. A loop gets them as `run.performance`.

    Each method returns what it was given, or an equivalent, faster implementation. Compiled code
    and CUDA graphs fall back to eager mode where they fail.

    Example:
        run.performance.compile_regions(run.performance.place(model), Block)
        model, optimizer = run.prepare(model, optimizer)
        step = run.performance.graph(update, optimizer)
    """

    device: torch.device
    plain: bool = False
    precision: str = "fp32"
    compiles: bool = False
    keeps_layout: bool = False
    """For a network that is slower channels-last, and for FSDP, which refuses that layout."""
    graphs: bool = True
    graph_failure: GraphFailure = field(default_factory=GraphFailure, compare=False, repr=False)
    """Why CUDA graphs are off, if a capture has failed."""
    requests: set[str] = field(default_factory=set, compare=False, repr=False)
    """What the loop has asked for, granted or not, so that a run can refuse an idle flag."""
    _kept_graphs: dict[Callable, Graphed] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def for_run(cls, config: RunConfig, device: torch.device, precision: str) -> "Performance":
        """Choose the optimisations for a run, whose `precision` is "fp32", "bf16" or "fp16"."""
        is_long = (config.schedule_steps or config.steps) >= MIN_STEPS_TO_COMPILE
        # The compiler picks kernels by timing them, so its bits differ from launch to launch.
        repays = is_long and config.mode == "train" and not config.deterministic
        wanted = (repays and device.type == "cuda") if config.compile is None else config.compile
        return cls(
            device,
            config.plain,
            precision,
            compiles=wanted and not config.plain,
            keeps_layout=uses_fsdp(),
            graphs=config.graphs,
            graph_failure=GraphFailure(config.folder),
        )

    @classmethod
    def for_use(
        cls, device: str | torch.device | None = None, compiles: bool = False
    ) -> "Performance":
        """Choose the optimisations for a trained model on `device`, by default the best one."""
        device = torch.device(device or best_device())
        precision = "bf16" if has_fast_bf16(device) else "fp32"
        return cls(device, precision=precision, compiles=compiles)

    @property
    def targets_gpu(self) -> bool:
        """Whether to use the implementations that are faster on a CUDA GPU."""
        return self.device.type == "cuda" and not self.plain

    @property
    def is_compiled(self) -> bool:
        """Whether compilation is asked for, and works on this machine."""
        return self.compiles and compiler_works(self.device)

    @property
    def uses_graphs(self) -> bool:
        """Whether steps are replayed as CUDA graphs."""
        is_forbidden = os.environ.get("STEADYLOOP_GRAPHS", "").lower() in ("0", "false")
        return self.targets_gpu and self.graphs and not is_forbidden

    @property
    def dtype(self) -> torch.dtype:
        """The type in which matrix products and convolutions run."""
        return _DTYPES.get(self.precision, torch.float32)

    @property
    def memory_format(self) -> torch.memory_format:
        """The layout for a 2-D convolutional network's inputs."""
        return torch.contiguous_format if self.plain or self.keeps_layout else torch.channels_last

    def autocast(self) -> torch.autocast:
        """Return the run's mixed precision, for code outside a prepared model's `forward`."""
        dtype = _DTYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype, bool(dtype), cache_enabled=False)

    def place(self, network: Network) -> Network:
        """Move `network` to the device, with its convolutions channels-last."""
        network.to(self.device)
        if self.memory_format == torch.contiguous_format:
            return network
        for tensor in chain(network.parameters(), network.buffers()):
            if layout := _CHANNELS_LAST.get(tensor.ndim):
                tensor.data = tensor.data.to(memory_format=layout)
        return network

    def fuse(self, optimizer: torch.optim.Optimizer) -> None:
        """Make `optimizer` fused, if it is an Adam with `fused` and `foreach` unset."""
        is_adam = isinstance(optimizer, torch.optim.Adam)
        for group in optimizer.param_groups if is_adam and not self.plain else ():
            is_free = group["fused"] is None and group["foreach"] is None
            if is_free and all(parameter.is_floating_point() for parameter in group["params"]):
                group["fused"] = True

    def compile(self, function: Function, fixed_shapes: bool = True) -> Function:
        """Compile `function` if this run compiles, for fixed shapes or for varying ones."""
        self.requests.add("compile")
        return (
            cast(Function, compile_with_fallback(function, fixed_shapes))
            if self.is_compiled
            else function
        )

    def compile_regions(self, network: nn.Module, *kinds: type, method: str = "forward") -> None:
        """Compile parts of a network in place, for training.

        Parts of one class share their code, so this takes a fraction of compiling the whole.
        Evaluation stays eager, and state-dict keys stay as they are.

        Args:
            network: The whole network.
            *kinds: The classes of the parts to compile.
            method: Which of their methods.
        """
        self.requests.add("compile")
        for module in network.modules() if self.is_compiled else ():
            if isinstance(module, kinds):
                _compile_method(module, method, self.compile)

    def graph(self, step: Function, *optimizers: Any) -> Function:
        """Replay a step as one CUDA graph, where that is possible.

        A step that updates `optimizers` stays eager on several processes and in fp16, where DDP
        and the loss scaler decide things on the host. A step without them, as in validation, keeps
        its graph: asking again for an equal `step` gives the same one.

        Args:
            step: Takes positional arguments of fixed shapes. Whatever changes between calls must
                be a tensor among them, or a learning rate.
            *optimizers: Those that it steps.
        """
        updated = [optimizer for optimizer in optimizers if optimizer is not None]
        is_on_host = processes.world_size() > 1 or self.precision == "fp16"
        is_capturable = all("capturable" in optimizer.defaults for optimizer in updated)
        if not self.uses_graphs or (updated and is_on_host) or not is_capturable:
            return step
        self.graph_failure.announce()
        with suppress(KeyError, TypeError):  # A step need not be hashable.
            return cast(Function, self._kept_graphs[step])
        graphed = Graphed(step, updated, self.device, self.precision, self.graph_failure)
        if not updated and len(self._kept_graphs) < _MOST_KEPT_GRAPHS:
            with suppress(TypeError):
                self._kept_graphs[step] = graphed
        return cast(Function, graphed)


def _compile_method(module: nn.Module, name: str, compile: Callable[[Any], Any]) -> None:
    # Neither function holds the module, so a deep copy's method runs the copy's own layers.
    eager = getattr(getattr(module, name), "__func__", None)
    if eager is None:
        return
    compiled = compile(eager)

    @wraps(eager)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (compiled if self.training else eager)(self, *args, **kwargs)

    setattr(module, name, MethodType(method, module))
