"""The private and experimental parts of torch that the tracker relies on."""

from torch import nn
from torch.fx.experimental.optimization import fuse


def test_module_forward_hooks_lists_the_hooks():
    module = nn.ReLU()
    assert not module._forward_hooks
    module.register_forward_hook(print)
    assert module._forward_hooks


def test_module_forward_pre_hooks_lists_the_pre_hooks():
    module = nn.ReLU()
    assert not module._forward_pre_hooks
    module.register_forward_pre_hook(print)
    assert module._forward_pre_hooks


def test_fx_experimental_fuse_removes_a_batch_norm_after_a_convolution():
    fused = fuse(nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1)).eval(), inplace=True)
    assert [type(layer) for layer in fused.children()] == [nn.Conv2d]
