"""`torch.compile`, used only once it has been seen to compute what the eager function does."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from toolkit.console import logger
from toolkit.distributed import processes
from toolkit.distributed.batch_norm import unfused_batch_norm
from toolkit.performance.fallbacks import Fallbacks, first_line
from toolkit.performance.reachable import Reachable
from toolkit.performance.trials import Outcome, SavedState, disagreement, floats_in, on_host

# About one rounding in each precision. A GPU's fp32 convolutions round as fp16 does, in TF32.
_ROUNDING = {"fp32": 1e-6, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}


@cache
def compiler_problem(device: torch.device) -> str | None:
    """Tries a trivial function, to find a missing C compiler or an old GPU in seconds."""
    try:
        with torch._dynamo.config.patch(suppress_errors=False):
            torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:  # The toolchain's errors share no base class.
        return first_line(error)
    logger.info("compiling: the first step takes a minute or two (--compile false skips it)")
    return None


def _configure_compiler() -> None:
    import torch._functorch.config as autograd_config
    import torch._inductor.config as inductor_config

    # Blocks of one class share compiled code, and each of their shapes is a recompilation.
    torch._dynamo.config.recompile_limit = 64
    # Regions are too small to gain from being split at DDP's bucket boundaries.
    torch._dynamo.config.optimize_ddp = False
    # A recompilation that fails, later in the run, leaves that code eager.
    torch._dynamo.config.suppress_errors = True
    # So that a backward pass fails to compile with its forward one, where that can be handled.
    autograd_config.force_non_lazy_backward_lowering = True
    # Dropout draws the eager masks, so the two forms can be compared.
    inductor_config.fallback_random = True


def checked_compile(
    eager: Callable, fixed_shapes: bool, device: torch.device, precision: str, fallbacks: Fallbacks
) -> Callable:
    """`eager`, compiled. A trial precedes its first call with gradients, and its first without."""
    _configure_compiler()
    compiled = torch.compile(eager, dynamic=False if fixed_shapes else None)
    if isinstance(eager, nn.Module):  # Its caller expects a module back.
        return compiled
    has_passed: dict[bool, bool] = {}

    @wraps(eager)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not fallbacks.allows("compilation"):
            return eager(*args, **kwargs)
        mode = torch.is_grad_enabled()
        if mode not in has_passed:
            trial = _Trial(eager, (args, kwargs), device, precision)
            has_passed[mode] = trial.admits(compiled, fallbacks)
        is_used = has_passed[mode] and fallbacks.allows("compilation")
        return (compiled if is_used else eager)(*args, **kwargs)

    return checked


class _Trial:
    """Compares a compiled function's outputs, gradients and buffers with the eager one's."""

    def __init__(self, eager: Callable, inputs: Any, device: torch.device, precision: str) -> None:
        self._eager, self._inputs, self._device, self._precision = eager, inputs, device, precision
        self._reachable = Reachable(eager, *inputs[0], *inputs[1].values())

    def admits(self, compiled: Callable, fallbacks: Fallbacks) -> bool:
        if not self._can_repeat():
            return True
        self._state, collectives = SavedState(self._reachable, self._device), _collectives()
        is_tf32 = self._precision == "fp32" and self._device.type == "cuda"
        try:
            expected = self._run(self._eager)
            jittered = self._run(self._eager, _ROUNDING["tf32" if is_tf32 else self._precision])
        except RuntimeError:  # Such as reentrant checkpointing, which `autograd.grad` cannot pass.
            return True
        # A function that communicates is called by all processes at once, so they can agree here.
        communicates = _collectives() > collectives
        try:
            with torch._dynamo.config.patch(suppress_errors=False):
                actual = self._run(compiled)
            problem = disagreement(actual, expected, jittered, self._precision)
        except Exception as error:
            problem = first_line(error)
            if communicates:  # The others may be waiting in the compiled form's collectives.
                with unfused_batch_norm():
                    self._run(self._eager)
        if problem:
            name = getattr(self._eager, "__qualname__", "a function")
            fallbacks.report("compilation", f"{name} failed its check ({problem})")
        if communicates:
            fallbacks.share()
        return not problem

    def _can_repeat(self) -> bool:
        """False where a second call would have effects that cannot be undone."""
        updaters = Optimizer | Accelerator | nn.parallel.DistributedDataParallel
        modules = self._reachable.of_type(nn.Module)
        return not self._reachable.of_type(updaters) and not any(
            module._forward_hooks or module._forward_pre_hooks for module in modules
        )

    def _run(self, function: Callable, jitter: float = 0) -> Outcome:
        """Call `function` and differentiate it, with its weights and inputs off by `jitter`."""
        args, kwargs = inputs = tree_map_only(Tensor, _copy_of_input, self._inputs)
        weights = self._reachable.of_type(nn.Parameter)
        noise = torch.Generator(self._device).manual_seed(0)
        try:
            for tensor in floats_in([inputs, weights]) if jitter else ():
                tensor.data.mul_(1 + jitter * self._normal(tensor, noise))
            # Or activation checkpointing around the call would count the trial's tensors too.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                outputs = floats_in(function(*args, **kwargs))
            outcome = {f"output {number}": [output] for number, output in enumerate(outputs)}
            outcome["gradient"] = self._gradients(outputs, floats_in([inputs, weights]))
            modules = self._reachable.of_type(nn.Module)
            outcome["state"] = floats_in([list(module.buffers(False)) for module in modules])
            return tree_map_only(Tensor, on_host, outcome)
        finally:
            self._state.restore()

    def _gradients(self, outputs: list[Tensor], sources: list[Tensor]) -> list[Tensor]:
        outputs = [output for output in outputs if output.requires_grad]
        sources = [source for source in sources if source.requires_grad]
        if not (outputs and sources):
            return []
        noise = torch.Generator(self._device).manual_seed(1)
        directions = [self._normal(output, noise) / output.numel() ** 0.5 for output in outputs]
        with torch.autocast(self._device.type, enabled=False):
            return list(torch.autograd.grad(outputs, sources, directions, materialize_grads=True))

    def _normal(self, like: Tensor, noise: torch.Generator) -> Tensor:
        return torch.randn(like.shape, generator=noise, device=self._device).to(like.device)


def _copy_of_input(tensor: Tensor) -> Tensor:
    """Cut off from what made it. It is no leaf, so a function may still write to it."""
    if isinstance(tensor, nn.Parameter):
        return tensor
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _collectives() -> int:
    """How many collectives this process has taken part in."""
    return dist.group.WORLD._get_sequence_number_for_group() if processes.world_size() > 1 else 0  # type: ignore[union-attr]
