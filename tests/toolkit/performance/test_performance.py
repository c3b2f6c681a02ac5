import pytest
import torch
from torch import nn

from toolkit import Run, RunConfig
from toolkit.logs.progress import Throughput
from toolkit.performance.options import Performance


@pytest.mark.parametrize(
    ("settings", "device", "compiles"),
    [
        ({"steps": 5000}, "cuda", True),
        ({"steps": 4999}, "cuda", False),
        ({"steps": 9000, "schedule_steps": 100}, "cuda", False),
        ({"steps": 5000, "deterministic": True}, "cuda", False),
        ({"steps": 5000, "compile": False}, "cuda", False),
        ({"steps": 5000, "mode": "test"}, "cuda", False),
        ({"steps": 5000}, "cpu", False),
        ({"steps": 1, "compile": True}, "cpu", True),
        ({"steps": 5000, "compile": True, "plain": True}, "cuda", False),
    ],
)
def test_only_a_run_that_repays_it_is_compiled(settings, device, compiles):
    assert (
        Performance.for_run(RunConfig(**settings), torch.device(device), "bf16").compiles
        == compiles
    )


@pytest.mark.parametrize(
    ("profile", "settings", "has_bf16", "expected"),
    [
        ("no", {}, True, "bf16"),
        ("no", {}, False, "fp32"),
        ("bf16", {}, False, "bf16"),
        ("bf16", {"precision": "fp32"}, True, "fp32"),
        ("bf16", {"plain": True}, True, "fp32"),
    ],
)
def test_precision_follows_the_flag_then_the_profile_then_the_device(
    profile, settings, has_bf16, expected, monkeypatch
):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", profile)
    monkeypatch.setattr("toolkit.distributed.accelerator.has_fast_bf16", lambda _: has_bf16)
    with Run(RunConfig(**settings)) as run:
        assert run.performance.precision == expected


@pytest.mark.parametrize("plain", [False, True])
def test_plain_turns_off_the_layout_and_the_fused_kernels(plain):
    with Run(RunConfig(plain=plain)) as run:
        conv = run.performance.place(nn.Conv3d(2, 2, 3))
        optimizer = run.prepare(torch.optim.AdamW(conv.parameters()))
        assert conv.weight.is_contiguous() == plain
        assert bool(optimizer.param_groups[0]["fused"]) != plain
        assert torch.backends.cuda.flash_sdp_enabled() != plain
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(("loading", "warnings_given"), [(1, 0), (6, 1)])
def test_a_slow_loader_is_measured_and_named_once(loading, warnings_given, monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr("toolkit.logs.progress.perf_counter", lambda: now[0])

    def batches():
        while True:
            now[0] += loading
            yield

    meter = Throughput()
    timed = meter.timed(batches(), "Add workers")
    next(timed)
    meter.restart(0)
    for _ in range(20):
        next(timed)
        now[0] += 10 - loading
    assert meter.read(400) == {"samples_per_second": 2, "data_wait": loading / 10}
    assert capsys.readouterr().err.count("60% of the time. Add workers") == warnings_given
