"""Replaying a whole step as one CUDA graph: in bf16, kernel launches limit most steps."""

import gc
import random
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, cuda
from torch.utils._pytree import tree_leaves, tree_map_only

from toolkit import files
from toolkit.console import logger
from toolkit.errors import UserError
from toolkit.performance.compiling import first_line
from toolkit.performance.reachable import Reachable
from toolkit.performance.trials import Outcome, SavedState, disagreement, floats_in, on_host

# Optimiser state, cuDNN's choices and compiled code must all exist before a capture.
CALLS_BEFORE_CAPTURE = 3
# Each graph keeps its own working memory.
_MOST_GRAPHS = 3
_MOST_SIGNATURES = 50
# `cuda.Stream()` deals out this many streams in turn, and then the same ones again.
_STREAMS_IN_POOL = 32


class GraphFailure:
    """The reason why a capture failed, if one has.

    The run folder keeps it, so a resume stays eager too.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.path = folder and folder / "fallbacks.json"
        record = files.read_json(self.path) if self.path and self.path.is_file() else {}
        self.reason: str | None = record.get("CUDA graphs")
        self._is_announced = False

    def report(self, reason: str) -> None:
        """Turn graphs off, for this launch and later ones."""
        self.reason = reason
        if self.path and self.path.parent.is_dir():
            files.write_json(self.path, {"CUDA graphs": reason})
        self.announce()

    def announce(self) -> None:
        """Say once that graphs are off, if they are."""
        if self.reason and not self._is_announced:
            self._is_announced = True
            retry = f". Delete {self.path} to try again" if self.path else ""
            logger.warning(f"going on without CUDA graphs: {self.reason}{retry}")


@dataclass
class _Capture:
    graph: cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any

    def replay(self, leaves: list[Any]) -> Any:
        for static, tensor in zip(self.inputs, filter(torch.is_tensor, leaves), strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return tree_map_only(Tensor, torch.clone, self.outputs)


class Graphed:
    """A wrapper that replays `step`, once it has often seen arguments of the same shapes.

    A replay runs no Python. So a step stays eager if it waits for the device, or once a Python
    value that it can reach changes. The first replay is compared with an eager step.
    """

    is_paused: ClassVar[bool] = False
    _alive: ClassVar["weakref.WeakSet[Graphed]"] = weakref.WeakSet()

    def __init__(
        self,
        step: Callable[..., Any],
        optimizers: Sequence[Any],
        device: torch.device,
        precision: str,
        failure: GraphFailure,
    ) -> None:
        self._step, self._optimizers = step, optimizers
        self._device, self._precision, self._failure = device, precision, failure
        self._calls: Counter[Hashable] = Counter()
        self._watched: dict[Hashable, Reachable] = {}
        self._captures: dict[Hashable, _Capture] = {}
        self._stream: Any = self._unshared_stream()
        self._is_eager = self._stream is None
        if not self._is_eager:
            Graphed._alive.add(self)

    def _unshared_stream(self) -> cuda.Stream | None:
        """Find a stream that no other graph uses.

        Dropping a graph frees its stream's cuBLAS workspace.
        """
        taken = [graphed._stream for graphed in Graphed._alive]
        streams = (cuda.Stream(self._device) for _ in range(_STREAMS_IN_POOL))
        return next((stream for stream in streams if stream not in taken), None)

    def __call__(self, *arguments: Any) -> Any:
        if Graphed.is_paused:
            return self._step(*arguments)
        for optimizer in self._optimizers:  # An eager step needs this too, to have the same bits.
            _make_capturable(optimizer)
        if self._is_eager or self._failure.reason:
            return self._step(*arguments)
        leaves = tree_leaves(arguments)
        signature = tuple(map(_signature, leaves))
        if signature in self._watched and (name := self._watched[signature].changed()):
            self._stay_eager(f"{name} changes, and a replay would freeze it. Pass it as a tensor")
            return self._step(*arguments)
        with cuda.device(self._device):
            if signature in self._captures:
                return self._captures[signature].replay(leaves)
            if len(self._captures) == _MOST_GRAPHS:
                return self._step(*arguments)
            self._calls[signature] += 1
            if len(self._calls) > _MOST_SIGNATURES:
                self._stay_eager("its arguments keep changing. Pass numbers as tensors")
            if self._calls[signature] > CALLS_BEFORE_CAPTURE:
                return self._capture_and_check(arguments, signature)
            with self._on_capture_stream():
                if self._calls[signature] < CALLS_BEFORE_CAPTURE:
                    return self._step(*arguments)
                return self._rehearse(arguments, signature)

    def _stay_eager(self, reason: str) -> None:
        self._drop_graphs()
        logger.warning(f"this step has no CUDA graph: {reason}")

    def _drop_graphs(self) -> None:
        self._is_eager = True
        self._captures.clear()
        self._watched.clear()

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        """Run eager calls on the capture's stream.

        Autograd ties each gradient accumulator to a stream.
        """
        self._stream.wait_stream(cuda.current_stream())
        with cuda.stream(self._stream):
            yield
        cuda.current_stream().wait_stream(self._stream)

    def _reachable(self, arguments: tuple) -> Reachable:
        objects = [leaf for leaf in tree_leaves(arguments) if not torch.is_tensor(leaf)]
        return Reachable(self._step, *self._optimizers, *objects)

    def _rehearse(self, arguments: tuple, signature: Hashable) -> Any:
        """Run the step and watch for host syncs, which would fail a capture beyond repair."""
        self._watched[signature], generators = self._reachable(arguments), self._host_generators()
        lr_writes = self._lr_writes()
        with warnings.catch_warnings(record=True, action="always") as caught:
            cuda.set_sync_debug_mode("warn")
            try:
                outputs = self._step(*arguments)
            finally:
                cuda.set_sync_debug_mode("default")
        if waits := [warning for warning in caught if "called a synchron" in str(warning.message)]:
            self._stay_eager(f"{waits[0].filename}:{waits[0].lineno} waits for the GPU")
        elif self._host_generators() != generators:
            self._stay_eager("it draws random numbers on the host, which a replay would repeat")
        elif self._lr_writes() != lr_writes:
            self._stay_eager("it sets the learning rate. Step the scheduler outside it")
        return outputs

    def _lr_writes(self) -> list[int | None]:
        """Count the writes to each learning rate, since a scheduler may repeat a value at first."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [getattr(group["lr"], "_version", None) for group in groups]

    def _host_generators(self) -> object:
        _, key, *position = np.random.get_state()
        torchs = torch.get_rng_state().tolist() if self._device.type != "cpu" else None
        return random.getstate(), list(key), position, torchs

    def _capture_and_check(self, arguments: tuple, signature: Hashable) -> Any:
        """Take the step as a first replay, or eagerly if that fails or gives other numbers."""
        state = SavedState(self._reachable(arguments), self._device)
        with self._on_capture_stream():
            expected, repeat = (self._try_eagerly(arguments, state) for _ in range(2))
        stream = cuda.current_stream()
        try:
            self._captures[signature] = self._capture(arguments)
            outputs = self._captures[signature].replay(tree_leaves(arguments))
            problem = disagreement(_outcome(outputs, state), expected, repeat, self._precision)
        except Exception as error:  # Python code of any kind can object to being captured.
            problem = first_line(error)
        if not problem:
            return outputs
        self._drop_graphs()
        reason = f"a capture failed its check ({problem})"
        self._failure.report(reason)
        self._require_usable_device(stream, reason)
        state.restore()
        return self._step(*arguments)

    def _try_eagerly(self, arguments: tuple, state: SavedState) -> Outcome:
        outcome = _outcome(self._step(*tree_map_only(Tensor, torch.clone, arguments)), state)
        state.restore()
        return outcome

    def _capture(self, arguments: tuple) -> _Capture:
        arguments, graph = tree_map_only(Tensor, torch.clone, arguments), cuda.CUDAGraph()
        is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        with (
            _without_garbage_collection(),
            # Otherwise the generator's tensors, which all graphs share, would become read-only.
            torch.inference_mode(False),
            # The mode is thread-local, because a loader goes on pinning memory meanwhile.
            cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_gradients),
        ):
            outputs = self._step(*arguments)
        return _Capture(graph, list(filter(torch.is_tensor, tree_leaves(arguments))), outputs)

    def _require_usable_device(self, stream: cuda.Stream, reason: str) -> None:
        """Stop if a broken capture has left its stream or the random generator capturing."""
        with suppress(RuntimeError):
            cuda.set_stream(stream)
            torch.rand(1, device=self._device)
            cuda.synchronize()
            return
        way_on = "Run the same command" if self._failure.path else "Set STEADYLOOP_GRAPHS=false"
        raise UserError(f"{reason}, and left CUDA unusable. {way_on} to go on without graphs")


def _make_capturable(optimizer: torch.optim.Optimizer) -> None:
    """Keep the learning rates and step counts on the device. A resume loads them on the host."""
    for group in (group for group in optimizer.param_groups if group["params"]):
        device = group["params"][0].device
        group["lr"] = torch.as_tensor(group["lr"], device=device)
        if not group["capturable"]:
            group["capturable"] = True
            for state in filter(None, map(optimizer.state.get, group["params"])):
                state.update(tree_map_only(Tensor, partial(Tensor.to, device=device), state))


def _outcome(outputs: Any, state: SavedState) -> Outcome:
    """Collect a step's outputs, its update of the weights, and the other tensors' new values."""
    outcome = {f"output {n}": [on_host(output)] for n, output in enumerate(floats_in(outputs))}
    outcome["update"], outcome["state"] = [], []
    for tensor, before in state.copies:
        if tensor.requires_grad:
            outcome["update"].append(on_host(tensor) - before)
        elif tensor.is_floating_point():
            outcome["state"].append(on_host(tensor))
    return outcome


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, int | float | str) else id(leaf)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection.

    Freeing an old graph during a capture would break the capture.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def graphs_paused() -> Iterator[None]:
    """Run every step eagerly, for tools that must see each operator."""
    before, Graphed.is_paused = Graphed.is_paused, True
    try:
        yield
    finally:
        Graphed.is_paused = before
