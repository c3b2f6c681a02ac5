"""Replaying a whole step as one CUDA graph: in bf16, kernel launches limit most steps."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, cuda
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from toolkit.console import logger

# Optimiser state, cuDNN's choices and compiled code must all exist before a capture.
CALLS_BEFORE_CAPTURE = 3
# Each graph keeps its own working memory.
_MOST_GRAPHS = 3


@dataclass
class _Capture:
    graph: cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class Graphed:
    """Calls `step`, and replays it once it has often seen arguments of the same shapes.

    Whatever changes between calls must reach the step through a tensor among its arguments, or
    through the optimisers' learning rates. A step that waits for the device is never captured.
    """

    is_paused: ClassVar[bool] = False

    def __init__(self, step: Callable[..., Any], optimizers: Sequence[Any] = ()) -> None:
        self._step, self._optimizers = step, optimizers
        self._stream = cuda.Stream()
        self._calls: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture] = {}
        self._has_room = True

    def __call__(self, *arguments: Any) -> Any:
        if Graphed.is_paused:
            return self._step(*arguments)
        leaves, structure = tree_flatten(arguments)
        signature = tuple(map(_signature, leaves))
        if signature not in self._captures:
            if not self._has_room:
                return self._step(*arguments)
            self._calls[signature] += 1
            if self._calls[signature] <= CALLS_BEFORE_CAPTURE:
                return self._warm_up(arguments, self._calls[signature] == CALLS_BEFORE_CAPTURE)
            self._captures[signature] = self._capture(leaves, structure)
            self._has_room = len(self._captures) < _MOST_GRAPHS
        capture = self._captures[signature]
        for static, tensor in zip(capture.inputs, filter(torch.is_tensor, leaves), strict=True):
            static.copy_(tensor)
        capture.graph.replay()
        return tree_map_only(Tensor, torch.clone, capture.outputs)

    def _warm_up(self, arguments: tuple, is_last: bool) -> Any:
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            lr = torch.as_tensor(group["lr"], device=group["params"][0].device)
            group.update(lr=lr, capturable=True)
        # Warm up on the capture's stream: autograd ties each gradient accumulator to a stream.
        self._stream.wait_stream(cuda.current_stream())
        with cuda.stream(self._stream):
            outputs = self._rehearse(arguments) if is_last else self._step(*arguments)
        cuda.current_stream().wait_stream(self._stream)
        return outputs

    def _rehearse(self, arguments: tuple) -> Any:
        """Run the step and watch for host syncs, which would fail a capture beyond repair."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._step(*arguments)
            finally:
                cuda.set_sync_debug_mode("default")
        if wait := next(
            (warning for warning in caught if "called a synchron" in str(warning.message)), None
        ):
            self._has_room = False
            logger.warning(
                f"{wait.filename}:{wait.lineno} waits for the GPU, so this step has no CUDA graph"
            )
        return outputs

    def _capture(self, leaves: list[Any], structure: Any) -> _Capture:
        leaves, graph = tree_map_only(Tensor, torch.clone, leaves), cuda.CUDAGraph()
        # Thread-local, because a loader goes on pinning memory meanwhile.
        with cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._step(*tree_unflatten(leaves, structure))
        return _Capture(graph, list(filter(torch.is_tensor, leaves)), outputs)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, int | float | str) else id(leaf)


@contextmanager
def graphs_paused() -> Iterator[None]:
    """For tools that must see each operator run."""
    before, Graphed.is_paused = Graphed.is_paused, True
    try:
        yield
    finally:
        Graphed.is_paused = before
