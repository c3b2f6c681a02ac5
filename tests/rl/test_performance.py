"""The fast forms against plain PyTorch, also for networks that a user has edited."""

import copy

import pytest
import torch
from torch import nn

from recipes.rl.networks.memory import Memory
from recipes.rl.performance import FlatAdam, last_norm
from toolkit import UserError


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


@pytest.mark.parametrize("clip_norm", [0, 0.5])
@pytest.mark.parametrize("edit", ["none", "frozen", "frozen later", "unused", "tied"])
def test_flat_adam_is_clipping_and_torchs_adam(edit, clip_norm):
    model = network()
    if edit == "frozen":
        model[0].requires_grad_(False)
    elif edit == "unused":
        model[0].spare = nn.Parameter(torch.ones(2))
    elif edit == "tied":
        model[2].weight = model[0].weight
    reference = copy.deepcopy(model)
    flat, adam = FlatAdam(model, clip_norm), torch.optim.Adam(reference.parameters(), eps=1e-5)
    for step, scale in enumerate((1, 0.01, 10, 1e-5, 1)):
        features = torch.randn(5, 3)
        for module in (model, reference):
            if edit == "frozen later" and step == 2:
                module[0].requires_grad_(False)
            (scale * module(features).square().sum()).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), clip_norm or torch.inf)
        for optimizer in (flat, adam):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(last_norm(flat), norm)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("undo_views", [nn.Module.zero_grad, nn.Module.double])
def test_flat_adam_refuses_parameters_that_have_left_its_tensors(undo_views):
    model = network()
    optimizer = FlatAdam(model)
    undo_views(model)
    with pytest.raises(UserError, match="no longer trains it"):
        optimizer.step()


def test_flat_adam_takes_parameters_that_lie_side_by_side_as_cudnn_packs_them():
    model = network()
    nn.utils.vector_to_parameters(torch.ones(24), model.parameters())
    optimizer = FlatAdam(model)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert all((parameter < 1).all() for parameter in model.parameters())


def test_flat_adam_refuses_what_flattening_would_change():
    shared, mixed = network(), network()
    shared[2].weight = nn.Parameter(shared[0].weight.detach().T)
    mixed[0].double()
    for model in (shared, mixed):
        with pytest.raises(UserError, match="one dtype that share no memory"):
            FlatAdam(model)


@pytest.mark.parametrize(("kind", "base"), [("gru", nn.GRU), ("lstm", nn.LSTM)])
def test_acting_runs_the_forward_of_an_edited_rnn(kind, base):
    class Doubled(base):
        def forward(self, *inputs):
            outputs, state = super().forward(*inputs)
            return 2 * outputs, state

    memory = Memory(kind, 5, 4)
    inputs = torch.randn(1, 3, 5), torch.randn(3, memory.state_size), torch.zeros(1, 3, dtype=bool)
    outputs, state = memory(*inputs)
    memory.rnn.__class__ = Doubled
    torch.testing.assert_close(memory(*inputs), (2 * outputs, state))
