"""What a run shows: the progress bar, TensorBoard, `metrics.jsonl` and sample images."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate
from torch import Tensor, nn

from toolkit import files
from toolkit.checkpoint.run_folder import METRICS, mark_stepped
from toolkit.logs.progress import Progress
from toolkit.logs.trackers import Trackers
from toolkit.metrics import format_values
from toolkit.updates import unwrapped

_SET_ASIDE = "metrics-set-aside.jsonl"


class Logs:
    """The writers of one run. Only the main process has one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.trackers = Trackers()
        self._latest: Mapping[str, float] = {}
        self._speed = ""
        self._purge_step: int | None = None
        self._row: dict[str, Any] = {}
        self._progress: Progress | None = None

    @cached_property
    def _board(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(str(self._folder / "tensorboard"), purge_step=self._purge_step)

    def rewind(self, step: int) -> None:
        """Set aside what was logged after `step`, since those steps will be taken again."""
        self._purge_step = step + 1
        path = self._folder / METRICS
        with path.open("a+b") as file:
            if not file.tell():
                return
            with mmap(file.fileno(), 0, access=ACCESS_READ) as rows:
                end = _end_of_step(rows, step)
                if later := rows[end:].rstrip():
                    with (self._folder / _SET_ASIDE).open("ab") as aside:
                        aside.write(later + b"\n")
                lacks_newline = end and rows[end - 1 : end] != b"\n"
            file.truncate(end)
            if lacks_newline:
                file.write(b"\n")

    def show_progress(self, step: int, steps: int, losses: Mapping[str, float]) -> None:
        if self._progress is None:
            mark_stepped(self._folder)
            self._progress = Progress(self._folder.name, step, steps)
        self._latest = losses or self._latest
        self._progress.show(step, lambda: format_values(self._latest) + self._speed)

    def end_progress(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None

    def scalars(self, split: str, values: Mapping[str, float], step: int) -> None:
        named = {f"{split}/{key}": value for key, value in values.items()}
        for key, value in named.items():
            self._board.add_scalar(key, value, step)
        self.trackers.log(named, step)

    def add_speed(self, speed: Mapping[str, float], step: int) -> None:
        """Log the speed.

        It stays out of `metrics.jsonl`, which is then the same for any two equal runs.
        """
        self._speed = ", {samples_per_second:,.1f} samples/s".format(**speed)
        if "data_wait" in speed:
            self._speed += ", {data_wait:.0%} data wait".format(**speed)
        self.scalars("speed", speed, step)

    def add_to_row(self, split: str, values: Mapping[str, float], clock: dict[str, int]) -> None:
        """Add values to the step's line of `metrics.jsonl`, which training and validation share."""
        if self._row.get("step") != clock["step"]:
            self.write_row()
        self._row |= clock
        for key, value in values.items():
            self._row[f"{split}/{key}"] = value if math.isfinite(value) else None
        self.scalars(split, values, clock["step"])

    def write_row(self) -> None:
        if self._row:
            row, self._row = self._row, {}
            with (self._folder / METRICS).open("a") as file:
                file.write(json.dumps(row) + "\n")

    def image(self, name: str, image: np.ndarray | Tensor, step: int) -> Path:
        from PIL import Image  # A loop without images needs no image library.

        image = _as_pixels(image)
        self._board.add_image(name, np.atleast_3d(image), step, dataformats="HWC")
        self.trackers.image(name, image, step)
        path = self._folder / "samples" / f"{name.replace('/', '-')}-{step:08d}.png"
        with files.atomic(path) as partial:
            Image.fromarray(image).save(partial, compress_level=3)
        return path

    def flush(self) -> None:
        self.write_row()
        if "_board" in vars(self):
            self._board.flush()

    def close(self) -> None:
        self.end_progress()
        self.trackers.close()
        self.write_row()
        if "_board" in vars(self):
            self._board.close()


def _as_pixels(image: np.ndarray | Tensor) -> np.ndarray:
    """Convert an image to uint8, `[height, width]` or with its channels last."""
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 2 and pixels.shape[2:] not in ((1,), (3,), (4,)):
        raise ValueError(f"an image has 1, 3 or 4 channels, and not the shape {pixels.shape}")
    if pixels.dtype.kind in "fb":
        pixels = np.nan_to_num(pixels * np.float32(255)).round()
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _end_of_step(rows: mmap, step: int) -> int:
    """Find the end of the line for `step`.

    The search runs backwards, so its cost does not grow with the run's age.
    """
    end = len(rows)
    while end and _step_of(rows[(start := rows.rfind(b"\n", 0, end - 1) + 1) : end]) > step:
        end = start
    return end


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return math.inf


def summarise(modules: Mapping[str, nn.Module]) -> str:
    """Return a table of the networks and their parameter counts."""
    rows = []
    for name, module in modules.items():
        sized = [tensor for tensor in module.parameters() if not nn.parameter.is_lazy(tensor)]
        total = sum(tensor.numel() for tensor in sized)
        trained = sum(tensor.numel() for tensor in sized if tensor.requires_grad)
        rows.append([name, type(unwrapped(module)).__name__, total, trained])
    return tabulate(rows, ["network", "class", "parameters", "trained"], "plain", intfmt=",")
