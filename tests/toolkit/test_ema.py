import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from toolkit import EMA, Run, RunConfig, evaluating


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.second.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        return self.norm(self.second(self.first(x)))


@pytest.mark.parametrize(("step", "kept"), [(0, 0), (9, 0.5), (1000, 0.75)])
def test_weights_and_statistics_are_averaged_once_and_other_buffers_copied(step, kept):
    model = Tied()
    ema, before = EMA(model, 0.75), model.first.weight.detach().clone()
    with torch.no_grad():
        model.first.weight += 1
        model.norm.running_mean += 1
        model.mask[0] = 5
    ema.update(model, step)
    torch.testing.assert_close(ema.module.second.weight, before + 1 - kept)
    assert ema.module.norm.running_mean.tolist() == [1 - kept] * 2
    assert ema.module.mask.tolist() == [5, -torch.inf]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_ema_of_a_compiled_prepared_model_runs_its_own_layers(precision, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    with Run(RunConfig(compile=True, precision=precision)) as run:
        model, x = Tied(), torch.randn(4, 2)
        run.performance.compile_regions(model, Tied, nn.Linear)
        model = run.prepare(model)
        ema = EMA(model, 0.9)
        expected = model(x)
        nn.init.zeros_(model.first.weight)
        assert torch.equal(ema(x), expected)
        assert not torch.equal(model(x), expected)


def train(path, steps):
    """The loop in the manual."""
    with Run(RunConfig(path=path, steps=steps, schedule_steps=6)) as run:
        model = nn.Linear(1, 1)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        ema = EMA(model, 0.9)
        clock = run.resume(model=model, ema=ema, optimizer=optimizer)
        for batch in run.batches(torch.linspace(0, 1, 16)[:, None]):
            run.accelerator.backward((model(batch) - 3).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            ema.update(model, clock.step)
            clock.tick()
            run.save_if_due()
        with evaluating(ema) as network:
            assert network.bias != model.bias
    return load_file(run.checkpoint / "ema.safetensors")


def test_an_ema_resumes_exactly_and_is_saved_under_the_models_keys():
    train("stopped", 3)
    resumed = train("stopped", 6)
    assert resumed.keys() == {"weight", "bias"}
    torch.testing.assert_close(resumed, train("straight", 6), rtol=0, atol=0)
