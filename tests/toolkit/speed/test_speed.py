"""What the speed test counts. How long anything takes is never asserted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from toolkit.speed import measure_speed, measure_step, meters
from toolkit.speed.meters import count_macs

MIB = 2**20


class Attention(nn.Module):
    def forward(self, tokens):
        return F.scaled_dot_product_attention(tokens, tokens[:, :, :5], tokens[:, :, :5])


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.Linear(3, 5), (2, 7, 3), 2 * 7 * 3 * 5),
        (nn.Conv2d(4, 6, 3, stride=2, padding=1), (1, 4, 8, 8), 4 * 4 * 9 * 4 * 6),
        (nn.Conv2d(4, 4, 3, padding=1, groups=4), (1, 4, 8, 8), 8 * 8 * 9 * 4),
        (nn.ConvTranspose3d(4, 6, 2, stride=2), (1, 4, 3, 3, 3), 27 * 8 * 4 * 6),
        (Attention(), (2, 3, 7, 8), 2 * 3 * 7 * 5 * 8 * 2),
        (nn.LSTM(3, 5), (4, 2, 3), 4 * 2 * 4 * 5 * (3 + 5)),
        (nn.LayerNorm(3), (2, 3), 0),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_macs_are_those_worked_out_by_hand_and_a_backward_pass_adds_twice_as_many(
    layer, shape, expected
):
    inputs = torch.randn(shape, requires_grad=True)
    assert count_macs(lambda: layer(inputs)) == expected
    assert count_macs(lambda: meters.tensors_in(layer(inputs))[0].sum().backward()) == 3 * expected


def test_torchs_fused_transformer_layer_is_counted():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    speed = measure_speed(layer, torch.randn(3, 5, 8), repeats=1)
    assert speed.macs == 5 * (4 * 8 * 8 + 2 * 8 * 16) + 2 * 5 * 5 * 8
    assert layer.training and torch.backends.mha.get_fastpath_enabled()


def test_latency_is_the_median_after_the_warm_up_and_throughput_uses_the_real_batch(monkeypatch):
    clock, durations = [0.0], iter([9, 9, 0.1, 0.2, 0.3, 0.4, 5, 9, 9])
    monkeypatch.setattr(meters.time, "perf_counter", lambda: clock[0])

    def step():
        clock[0] += next(durations)

    speed = measure_step(step, nn.Linear(1, 1), batch_size=6, repeats=5)
    assert (speed.latency_ms, speed.latency_iqr_ms) == pytest.approx((300, 200))
    assert speed.samples_per_second == pytest.approx(20)
    assert "300.00" in str(speed)


def test_peak_memory_is_the_weights_and_what_is_alive_at_once():
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.ReLU(), nn.Flatten(), nn.ReLU())
    assert measure_speed(model, torch.ones(1024, 512), repeats=1).peak_memory_mib == 1 + 2 + 2


def test_a_training_step_counts_its_optimiser_and_each_part_alone():
    first, shared = nn.Linear(256, 512, bias=False), nn.Linear(512, 512, bias=False)
    model = nn.Sequential(first, shared, shared)
    optimizer, inputs = torch.optim.Adam(model.parameters()), torch.ones(2, 256)

    def step():
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    parts = {"first": first, "shared": shared}
    speed = measure_step(step, model, 2, optimizers=[optimizer], parts=parts, repeats=1)
    # The inputs need no gradient, so the first layer goes back through one product, not two.
    assert speed.parts["first"].macs == 2 * 256 * 512
    assert speed.parts["shared"].macs == 2 * 3 * 512 * 512
    assert speed.macs == sum(part.macs for part in speed.parts.values())
    assert speed.peak_memory_mib >= 4 * 4 * speed.parameters / MIB
    assert first.weight.grad is None
