"""Single steps, plain and tuned, with random weights and the inputs on the device."""

import math
from collections.abc import Iterator

from benchmarks.speed import Bench, Row
from benchmarks.speed.turns import Timing, Work, in_turns

_PAPERS_LOSS = {"losses.perceptual_network": "ade20k"}
# With the most milliseconds and GiB that each may take.
_GPU_STEPS = {
    "LaMa step, batch 32": (Work("ftr", {"config": "lama", **_PAPERS_LOSS}, True), 70, 9),
    "ZITS FTR step, batch 32": (Work("ftr", {"config": "zits", **_PAPERS_LOSS}, True), 105, 17),
    "TSR sampling, batch 32": (Work("tsr", {"config": "zits", "batch_size": 32}), 70, math.inf),
    "S-Tiny step, batch 32": (Work("tracker", {"config": "s_tiny"}, True), 25, math.inf),
}
_CPU_INFERENCE = {
    "LaMa, 512×512": Work("ftr", {"config": "lama", "val_size": 512}),
    "S-Tiny, one frame": Work("tracker", {"config": "s_tiny"}),
    "Segmenter, a `btcv` window": Work("segmentation", {"config": "btcv"}),
    "Segmenter, a `hippocampus` window": Work("segmentation", {"config": "hippocampus"}),
}
_CPU_TRAINING = {
    "`ftr -c small --lama`": Work("ftr", {"config": "small", "lama": True}),
    "`ftr -c lama`, batch 2": Work("ftr", {"config": "lama", "batch_size": 2}),
    "`tsr`": Work("tsr"),
    "`ssu`": Work("ssu"),
    "`tracker -c s_tiny`, batch 4": Work("tracker", {"config": "s_tiny", "batch_size": 4}),
    "`segmentation -c hippocampus`": Work("segmentation", {"config": "hippocampus"}),
}


def _compared(plain: Timing, tuned: Timing) -> str:
    memory = f", {plain.gib:.1f} to {tuned.gib:.1f} GiB" if tuned.gib else ""
    return f"{plain.ms:,.1f} ms plain, {tuned.ms:,.1f} tuned: {plain.ms / tuned.ms:.2f}×{memory}"


def _sized(work: Work, bench: Bench) -> Work:
    return Work(work.recipe, {"batch_size": 2}, work.trains) if bench.rehearses else work


def on_a_gpu(bench: Bench) -> Iterator[Row]:
    for name, (work, ms, gib) in _GPU_STEPS.items():
        work = _sized(work, bench)
        plain, tuned = in_turns(work.changed(plain=True), work)
        target = f"at most {ms} ms" + f" and {gib} GiB" * (gib < math.inf)
        yield Row(name, _compared(plain, tuned), target, tuned.ms <= ms and tuned.gib <= gib)


def segmenter_on_a_gpu(bench: Bench) -> Iterator[Row]:
    for batch, ms in ((4, 15), (1, math.inf)):
        sparse, dense = (
            _sized(
                Work("segmentation", {"config": preset, "batch_size": batch, "compile": True}),
                bench,
            )
            for preset in ("btcv", "btcv_dense")
        )
        plain, tuned, rival = in_turns(sparse.changed(plain=True), sparse, dense)
        yield Row(
            f"BTCV sparse inference, batch {batch}",
            f"{_compared(plain, tuned)}; dense {rival.ms:.1f} ms",
            f"at most {ms} ms, and " * (ms < math.inf) + "faster than dense",
            tuned.ms <= ms and tuned.ms < rival.ms,
        )


def _on_the_cpu(works: dict[str, Work], trains: bool, gain: float) -> Iterator[Row]:
    for name, work in works.items():
        work = Work(work.recipe, work.settings, trains, on_cpu=True)
        plain, tuned = in_turns(work.changed(plain=True), work)
        title = f"CPU {'training' if trains else 'inference'}: {name}"
        yield Row(title, _compared(plain, tuned), f"at least {gain}×", plain.ms >= gain * tuned.ms)


def cpu_inference(_: Bench) -> Iterator[Row]:
    return _on_the_cpu(_CPU_INFERENCE, False, 1.2)


def cpu_training(_: Bench) -> Iterator[Row]:
    return _on_the_cpu(_CPU_TRAINING, True, 1)
