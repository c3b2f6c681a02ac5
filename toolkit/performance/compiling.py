"""`torch.compile`, which falls back to eager mode where compilation fails."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

from toolkit.console import logger

_DYNAMO_SETTINGS = {
    # Blocks of one class share compiled code, and each of their shapes is a recompilation.
    "recompile_limit": 64,
    # Regions are too small to gain from being split at DDP's bucket boundaries.
    "optimize_ddp": False,
    # Code that fails to compile runs eagerly, with torch's own warning.
    "suppress_errors": True,
}


def first_line(error: BaseException) -> str:
    """Describe an error without the pages that a compiler adds."""
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@cache
def compiler_works(device: torch.device) -> bool:
    """Compile a trivial function, to find a missing C compiler or an old GPU in seconds."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:  # The toolchain's errors share no base class.
        reason = f"going on without compilation, which does not work here ({first_line(error)})"
        logger.warning(reason, extra={"all_processes": True})
        return False
    logger.info("compiling: the first step takes a minute or two (--compile false skips it)")
    return True


def compile_with_fallback(eager: Callable, fixed_shapes: bool) -> Callable:
    """Compile a function or a module. The compiler's settings hold only during its calls."""
    compiled: Any = torch.compile(eager, dynamic=False if fixed_shapes else None)
    if not isinstance(eager, nn.Module):
        return _with_settings(compiled, eager)
    compiled.forward = _with_settings(compiled.forward, eager.forward)
    return compiled


def _with_settings(compiled: Callable, eager: Callable) -> Callable:
    import torch._functorch.config as autograd_config
    import torch._inductor.config as inductor_config

    @wraps(eager)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return eager(*args, **kwargs)
        with (
            torch._dynamo.config.patch(_DYNAMO_SETTINGS),
            # A backward pass then compiles with its forward pass, where a failure is handled.
            autograd_config.patch(force_non_lazy_backward_lowering=True),
            # Dropout then draws the masks that it would in eager mode.
            inductor_config.patch(fallback_random=True),
        ):
            return compiled(*args, **kwargs)

    return call
