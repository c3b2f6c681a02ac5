"""One test for each private attribute of a library that the toolkit uses."""

import argparse

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


@pytest.mark.parametrize("state", [AcceleratorState, PartialState])
def test_accelerate_keeps_its_state_in_shared_state(state, monkeypatch):
    for kind in (AcceleratorState, PartialState):
        monkeypatch.setattr(kind, "_shared_state", {})
    Accelerator(cpu=True)
    assert "distributed_type" in state._shared_state


def test_dataloader_iterator_has_workers_and_shutdown_workers():
    fetcher = iter(DataLoader(range(4), num_workers=1))
    (worker,) = fetcher._workers
    assert worker.is_alive()
    fetcher._shutdown_workers()
    assert not worker.is_alive()


@pytest.mark.parametrize(("name", "kind"), [("recompile_limit", int), ("optimize_ddp", bool | str)])
def test_dynamo_config(name, kind):
    from torch._dynamo import config

    assert isinstance(getattr(config, name), kind)


def test_a_compiled_module_prefixes_its_keys_with_orig_mod():
    assert list(torch.compile(nn.Linear(1, 1, bias=False)).state_dict()) == ["_orig_mod.weight"]


def test_foreach_lerp():
    tensors = [torch.zeros(1)]
    torch._foreach_lerp_(tensors, [torch.ones(1)], 0.25)
    assert tensors[0].item() == 0.25


def test_cpu_is_amx_tile_supported():
    assert isinstance(torch.cpu._is_amx_tile_supported(), bool)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_mkldnn_is_mkldnn_bf16_supported():
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)


def test_cuda_is_in_bad_fork():
    assert torch.cuda._is_in_bad_fork() is False


def test_pytree():
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

    tree = {"a": [1, "text"], "b": (2,)}
    assert tree_unflatten(*tree_flatten(tree)) == tree
    assert tree_leaves(tree_map_only(int, lambda number: -number, tree)) == [-1, "text", -2]


def test_python_dispatch_mode_sees_operators():
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    matrix = torch.eye(2)
    with Recorder():
        matrix @ matrix
    assert names == ["mm"]


def test_batch_norms_derive_from_batchnorm_and_pass_training_by_keyword():
    from torch.nn.modules.batchnorm import _BatchNorm

    calls = {}

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls[func] = kwargs
            return func(*args, **(kwargs or {}))

    assert all(issubclass(kind, _BatchNorm) for kind in (nn.BatchNorm3d, nn.SyncBatchNorm))
    with Recorder():
        nn.BatchNorm1d(2)(torch.eye(2))
    assert calls[F.batch_norm]["training"] is True


@pytest.mark.parametrize("name", ["_rebuild_parameter", "_rebuild_tensor_v2"])
def test_torch_utils_rebuilds_tensors(name):
    rebuilders = {one.__reduce_ex__(2)[0] for one in (torch.ones(1), nn.Parameter(torch.ones(1)))}
    assert getattr(torch._utils, name) in rebuilders


def test_argparse_actions():
    parser = argparse.ArgumentParser(add_help=False)
    assert [parser.add_argument("--steps")] == parser._actions
