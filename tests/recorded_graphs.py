"""CUDA graphs imitated on a CPU, so that a step which could not be replayed is found out there.

As in a real capture, operators are recorded with their memory and their Python values, and a
replay runs no Python of the step's.
"""

import itertools
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from toolkit.performance.options import Performance
from toolkit.speed.meters import tensors_in

_THROUGH_THE_HOST = {"_local_scalar_dense", "equal", "lift_fresh", "masked_select", "nonzero"}


class RecordedGraph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self._operations, self._has_just_run = [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        is_masked = name.startswith("index") and any(
            one.dtype == torch.bool for one in tensors_in(args[1])
        )
        assert name not in _THROUGH_THE_HOST and not is_masked, f"{func} waits for the device"
        given = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        moves_data = not (func.is_view or torch.Tag.inplace_view in func.tags)
        if moves_data and func.namespace == "aten" and "empty" not in name:
            self._operations.append((func, given, [one.detach() for one in tensors_in(result)]))
        return result

    @torch.no_grad()
    def replay(self):
        RecordedGraph.replays += 1
        if self._has_just_run:  # Recording ran it, which a real capture does not.
            self._has_just_run = False
            return
        for func, (args, kwargs), outputs in self._operations:
            for output, fresh in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
                if output.data_ptr() != fresh.data_ptr():
                    output.copy_(fresh)


@contextmanager
def _capturing(graph, **_):
    with graph:
        yield


def imitate_graphs(monkeypatch, graph=RecordedGraph):
    """Returns the stand-in for `torch.cuda`. Like the real one, it has 32 streams to deal out."""
    monkeypatch.setattr(Performance, "targets_gpu", property(lambda self: not self.plain))
    monkeypatch.setattr(RecordedGraph, "replays", 0)
    streams = itertools.cycle([Mock() for _ in range(32)])
    cuda = Mock(CUDAGraph=graph, graph=_capturing, stream=nullcontext, device=nullcontext)
    cuda.Stream = lambda device: next(streams)
    monkeypatch.setattr("toolkit.performance.graphs.cuda", cuda)
    return cuda
