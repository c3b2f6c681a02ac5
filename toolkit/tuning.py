"""Two ways to launch fewer kernels: compiling a region, and replaying a whole step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[dict[str, Tensor]], dict[str, Tensor]]
# Optimiser state, cuDNN's choices and compiled code must all exist before a capture.
_STEPS_BEFORE_CAPTURE = 3


def compile_region(module: nn.Module, method: str = "forward") -> None:
    """Compile one method in place, for training only: validation would compile it all again.

    Modules of one class share the compiled code, and state-dict keys stay as they are.
    """
    eager = getattr(module, method)
    compiled = torch.compile(eager, dynamic=False)
    setattr(module, method, lambda *inputs: (compiled if module.training else eager)(*inputs))


class GraphedStep:
    """Runs `step(batch)` as one CUDA graph, from the fourth batch of the same shapes on.

    The step must not read the device from the host, and anything that changes between calls
    must reach it through the batch or the optimisers' learning rates.
    """

    def __init__(self, step: Step, optimizers: Sequence[Any]) -> None:
        self._step, self._optimizers = step, optimizers
        self._stream = torch.cuda.Stream()
        self._shapes: dict[str, Any] = {}
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}

    def __call__(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        shapes = {key: (one.shape, one.dtype) for key, one in batch.items()}
        if shapes != self._shapes:
            self._shapes, self._calls, self._graph = shapes, 0, None
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            return self._warm_up(batch)
        graph = self._graph or self._capture(batch)
        torch._foreach_copy_(list(self._inputs.values()), [batch[key] for key in self._inputs])
        graph.replay()
        return {key: one.clone() for key, one in self._outputs.items()}

    def _warm_up(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        for group in (group for one in self._optimizers for group in one.param_groups):
            rate = torch.as_tensor(group["lr"], device=group["params"][0].device)
            group.update(lr=rate, capturable=True)
        # On the capture's own stream, which autograd remembers.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _capture(self, batch: Mapping[str, Tensor]) -> torch.cuda.CUDAGraph:
        self._inputs = {key: one.clone() for key, one in batch.items()}
        self._graph = torch.cuda.CUDAGraph()
        # Thread-local, because a loader goes on pinning memory meanwhile.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._outputs = self._step(self._inputs)
        return self._graph
