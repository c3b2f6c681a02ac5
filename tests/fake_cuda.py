"""A CUDA device without a GPU: its tensors have a shape and a device, and no values.

The CPU's tensors stay real. Mixing the two raises, as on a GPU, and so does reading a value.
"""

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def _is_cuda(value):
    if isinstance(value, torch.device | str):
        return str(value).startswith("cuda")
    return isinstance(value, FakeTensor) and value.fake_device.type == "cuda"


class FakeCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.operations = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not any(map(_is_cuda, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if func is torch.Tensor.data_ptr:
            return id(args[0]) << 32
        if func is torch.Tensor.backward:  # Autograd's engine needs a real device.
            return _give_gradients(args[0])
        if func is torch.autograd.grad:
            with self._mode:
                return tuple(map(torch.empty_like, args[1]))
        with self._mode:
            result = func(*args, **kwargs)
        is_read = isinstance(result, FakeTensor) and not _is_cuda(result)
        assert not is_read, f"{func.__name__} copies to the host"
        self.operations.append(getattr(func, "__name__", ""))
        return result


def _give_gradients(loss):
    """A blank gradient for each weight that the loss depends on."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            if hasattr(node, "variable") and node.variable.grad is None:
                node.variable.grad = torch.empty_like(node.variable)
