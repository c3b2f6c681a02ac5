"""Steadyloop beside the programs that people would use instead, taking turns in one process."""

import importlib.util
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed import Bench, Row, quiet
from recipes import ftr
from recipes.inpainting import Inpainter
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks.optimizations import use_real_fourier_transforms
from recipes.tracking import Tracker
from recipes.tracking.config import Config as TrackerConfig
from recipes.tracking.networks.siamabc import SiamABC, random_crops
from toolkit import load_config
from toolkit.checkpoint import export_folder

_BIG_LAMA = {"generator.blocks": 18, "generator.layout": "lama"}
# For each side: the turns to time, and the target for our time as a share of the faster peer's.
_SIDES = {256: (3, 1), 512: (2, 1 / 1.2), 1024: (1, 1)}


def _in_turns(*works: Callable[[], object], turns: int) -> list[tuple[float, float]]:
    """Each one's median seconds, by the clock and of CPU time, after a turn that warms up."""

    def seconds(work: Callable[[], object]) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        return time.perf_counter() - wall, time.process_time() - cpu

    rounds = [[seconds(work) for work in works] for _ in range(1 + turns)][1:]
    return [tuple(pair) for pair in np.median(rounds, axis=0)]


def _engines(path: Path, side: int) -> dict[str, Callable[[dict], object]]:
    """Load the peers in fp32 and for this one size, which lets them fold the most constants."""
    import onnxruntime

    options, threads = onnxruntime.SessionOptions(), torch.get_num_threads()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("side", side)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    engines = {"onnxruntime": partial(session.run, None)}
    if not importlib.util.find_spec("openvino"):
        print("OpenVINO is skipped, because openvino is not installed", file=sys.stderr)
        return engines
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape({"image": [1, 3, side, side], "mask": [1, 1, side, side]})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    return engines | {"OpenVINO": openvino.compile_model(model, "CPU", settings)}


@torch.no_grad()
def big_lama(bench: Bench) -> Iterator[Row]:
    config = load_config(ftr.Config, "lama", **_BIG_LAMA)
    model, rng = InpaintingModel.build(config), np.random.default_rng(0)
    export_folder(bench.scratch, config, model.networks(), card="")
    network, path = model.generator.generator.eval(), bench.scratch / "big-lama.onnx"
    use_real_fourier_transforms(network)
    axes = {name: {2: "side", 3: "side"} for name in ("image", "mask")}
    example = torch.zeros(1, 4, 64, 64).split(3, 1)
    with quiet(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, example, str(path), input_names=list(axes), dynamic_axes=axes, dynamo=False
        )
    inpainter = Inpainter(bench.scratch, window=max(_SIDES), device="cpu")

    for side, (turns, target) in _SIDES.items():
        rgb = rng.integers(256, size=(side, side, 3), dtype=np.uint8)
        hole = rng.random((side, side)) < 0.2
        engines, feed = _engines(path, side), inpainter.onnx_inputs(rgb, hole)
        works = (partial(engine, feed) for engine in engines.values())
        ours, *peers = _in_turns(partial(inpainter, rgb, hole), *works, turns=turns)
        wall, cpu = ours / np.min(peers, axis=0)
        times = ", ".join(f"{name} {one[1]:.2f}" for name, one in zip(engines, peers, strict=True))
        yield Row(
            f"big-lama at {side}×{side} in `Inpainter`, against the faster peer",
            f"{ours[1]:.2f} s of CPU time; {times}: {cpu:.2f}×. By the clock {wall:.2f}×",
            f"at most {target:.2f}×",
            wall <= target,
        )


@torch.no_grad()
def tracker(bench: Bench) -> Iterator[Row]:
    import onnxruntime

    config, path = load_config(TrackerConfig, "fear_xs"), bench.scratch / "fear.onnx"
    network, folder = SiamABC(config.model).eval(), bench.scratch / "fear"
    export_folder(folder, config, {"model": network}, card="", keep=["model.backbone"])
    crops = random_crops(config.model, 1)
    inputs = {"template": network.embed(crops["template"])[0], "search": crops["search"]}
    network.forward = lambda template, search: network.track(template, None, search, 0)[:2]
    with quiet(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (*inputs.values(),), path, input_names=[*inputs], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, disabled_optimizers=["EliminateIdentity"])
    feed = {name: maps.numpy() for name, maps in inputs.items()}
    frame = np.random.default_rng(0).integers(256, size=(360, 640, 3), dtype=np.uint8)

    def hundred(work: Callable[[], object]) -> Callable[[], object]:
        return lambda: [work() for _ in range(100)]

    def updates(lost_below: float) -> Callable[[], object]:
        one = Tracker.load(folder, "cpu", lost_below=lost_below)
        one.init(frame, (300, 150, 40, 60))
        return hundred(partial(one.update, frame))

    works = updates(lost_below=0), hundred(partial(session.run, None, feed)), updates(lost_below=1)
    ours, peer, lost = (10 * wall for wall, _ in _in_turns(*works, turns=3))
    measured = f"{ours:.1f} ms; onnxruntime's network alone {peer:.1f}: {ours / peer:.2f}×"
    yield Row("FEAR-XS in `Tracker.update`, at 640×360", measured, "at most 1×", ours <= peer)
    measured = f"{lost:.1f} ms: {lost / ours:.2f}× an ordinary one"
    yield Row("A frame searched for a lost target", measured, "at most 5×", lost <= 5 * ours)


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
