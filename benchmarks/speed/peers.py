"""Steadyloop beside the programs that people would use instead, taking turns in one process."""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.speed import Bench, Row, quiet
from recipes import ftr
from recipes.inpainting import Inpainter
from recipes.inpainting.model import InpaintingModel, generator_inputs
from recipes.inpainting.networks.optimizations import use_real_fourier_transforms
from toolkit import load_config
from toolkit.checkpoint import export_folder

_BIG_LAMA = {"generator.blocks": 18, "generator.layout": "lama"}
_SIDE = 512


def _in_turns(*works: Callable[[], object], turns: int = 5) -> list[tuple[float, float]]:
    """Each one's median seconds, by the clock and of CPU time, after two turns that warm up."""

    def seconds(work: Callable[[], object]) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        return time.perf_counter() - wall, time.process_time() - cpu

    rounds = [[seconds(work) for work in works] for _ in range(2 + turns)][2:]
    return [tuple(pair) for pair in np.median(rounds, axis=0)]


@torch.no_grad()
def big_lama(bench: Bench) -> Iterator[Row]:
    import onnxruntime

    config = load_config(ftr.Config, "lama", **_BIG_LAMA)
    model, rng = InpaintingModel.build(config), np.random.default_rng(0)
    export_folder(bench.scratch, config, model.networks(), card="")
    rgbs = rng.integers(256, size=(1, _SIDE, _SIDE, 3), dtype=np.uint8)
    holes = rng.random((1, _SIDE, _SIDE)) < 0.2
    inputs = tuple(generator_inputs(config, torch.device("cpu"), image=rgbs, mask=holes).values())
    network = model.generator.generator.eval()

    # Both peers get this one size, which lets them fold the most into constants.
    with quiet(), warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(copy.deepcopy(network), inputs, check_trace=False)
        frozen = torch.jit.optimize_for_inference(torch.jit.freeze(traced))
        use_real_fourier_transforms(network)
        torch.onnx.export(network, inputs, path := bench.scratch / "big-lama.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}

    ours, onnx, script = _in_turns(
        partial(Inpainter.load(bench.scratch, "cpu")._model.fill, rgbs, holes),
        partial(session.run, None, feed),
        partial(frozen, *inputs),
        turns=3,
    )
    wall, cpu = (ours[clock] / min(onnx[clock], script[clock]) for clock in (0, 1))
    yield Row(
        f"big-lama at {_SIDE}×{_SIDE} in `Inpainter`, against the faster peer",
        f"{ours[0]:.2f} s; onnxruntime {onnx[0]:.2f}, frozen TorchScript {script[0]:.2f}: "
        f"{wall:.2f}×. In CPU time {ours[1]:.2f}, {onnx[1]:.2f} and {script[1]:.2f}: {cpu:.2f}×",
        "at most 1×",
        wall <= 1,
    )


def ppo(_: Bench) -> Iterator[Row]:
    from benchmarks import policy_speed

    rates = policy_speed.rates("none", 20_480, repeats=3)
    for peer, target in (("Stable-Baselines3", 1.6), ("SBX", 1)):
        if peer not in rates:
            print(policy_speed.NO_SBX, file=sys.stderr)
            continue
        gain = float(np.median(np.divide(rates["Steadyloop"], rates[peer])))
        work = f"PPO on CartPole, against {peer}"
        yield Row(work, f"{gain:.2f}×", f"at least {target}×", gain >= target)
