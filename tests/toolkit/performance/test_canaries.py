"""One test for each private attribute of torch that the fast forms' checks use."""

import torch
from torch import nn


def test_compiler_settings():
    import torch._functorch.config as autograd_config
    import torch._inductor.config as inductor_config

    assert isinstance(torch._dynamo.config.suppress_errors, bool)
    assert isinstance(autograd_config.force_non_lazy_backward_lowering, bool)
    assert isinstance(inductor_config.fallback_random, bool)


def test_a_module_keeps_its_members_in_dicts():
    norm = nn.BatchNorm1d(1)
    assert nn.Sequential(norm)._modules == {"0": norm}
    assert norm._parameters["weight"] is norm.weight
    assert norm._buffers["running_mean"] is norm.running_mean


def test_a_tensors_version_counts_writes_that_change_nothing():
    lr = torch.ones(())
    assert lr._version < lr.fill_(1)._version
