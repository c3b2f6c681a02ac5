"""Following one target through a video, a frame at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from recipes.tracking import boxes, crops, decoding
from recipes.tracking.config import TrackerConfig
from recipes.tracking.loading import load_network
from recipes.tracking.networks.siamabc import SiamABC
from recipes.tracking.tuning import freeze
from toolkit import require
from toolkit.checkpoint import find_model
from toolkit.config import check_settings, override
from toolkit.data import to_rgb
from toolkit.performance import Performance

Frame = np.ndarray | Image.Image
_CONFIDENCE_RATE = 0.1


@dataclass(frozen=True)
class Sighting:
    """Where the target is in one frame."""

    box: tuple[float, ...]
    """x, y, width and height in pixels. While the target is lost, the best guess."""
    confidence: float
    lost: bool


class Tracker:
    """Call `init` on the first frame and `update` on each later one. It keeps no frames."""

    def __init__(self, network: SiamABC, config: TrackerConfig, plain: bool = False) -> None:
        self._network, self._config = network, config
        self._respond = Performance(network.mean.device, plain).graph(network.respond)
        self._box: np.ndarray | None = None

    @classmethod
    def load(
        cls, model: str | Path, device: str | torch.device | None = None, **changes: Any
    ) -> "Tracker":
        """From a run, a checkpoint, an exported folder, a Hub id or one of the original's files.

        `changes` replace the model's `tracker` settings, as in `adaptation=0`.
        """
        network, config = load_network(find_model(model))
        config = override(config, {"tracker": changes})
        check_settings(config.tracker, "tracker.")
        return cls(freeze(network, Performance.for_use(device)), config.tracker)

    @torch.inference_mode()
    def init(self, frame: Frame, box: Sequence[float] | np.ndarray) -> Sighting:
        """Start on a new target: `(x, y, width, height)` in a uint8 RGB array or a PIL image."""
        frame, given = _as_rgb(frame), np.asarray(box, float)
        size = width, height = crops.size_of(frame)
        require(given.shape == (4,), f"a box is x, y, width and height, not {given.tolist()}")
        require(
            np.isfinite(given).all() and boxes.is_usable(given, size),
            f"the box {','.join(f'{value:g}' for value in given)} must cover at least "
            f"{boxes.MIN_SIDE}×{boxes.MIN_SIDE} pixels of the {width}×{height} frame",
        )
        self._box = decoding.place_in_frame(given, size, self._config.whole_pixels)
        self._fill = crops.mean_colour(frame)
        self._frame_count, self._usual_confidence = 0, 1.0
        self._remembered: tuple[np.ndarray, np.ndarray] | None = None
        template, search = self._dynamic_crops(frame, self._box)
        self._template = self._embed(template)
        self._refresh(template, search)
        return Sighting(tuple(given.tolist()), 1.0, lost=False)

    @torch.inference_mode()
    def update(self, frame: Frame) -> Sighting:
        """Find the target in the next frame."""
        if self._box is None:
            raise RuntimeError("call init(frame, box) before update(frame)")
        frame, config, model = _as_rgb(frame), self._config, self._network.config
        side = model.search_size
        search, region = self._crop(frame, self._box, model.search_context, side)
        scores, candidates = self._predict(search)
        last_sides = boxes.to_crop(self._box, region, side)[2:]
        box, confidence = decoding.choose_box(scores, candidates, last_sides, config)
        box = boxes.to_frame(box, region, side)
        self._box = decoding.place_in_frame(box, crops.size_of(frame), config.whole_pixels)
        if config.dynamic_update:
            self._learn_from(frame, self._box, confidence)
        return Sighting(tuple(self._box.tolist()), confidence, confidence < config.lost_below)

    def _predict(self, search: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits, distances = self._respond(
            self._mixed_template, self._earlier, self._on_device(search), self._config.adaptation
        )
        candidates = decoding.cell_boxes(distances[0].cpu().numpy(), self._network.config.stride)
        return logits[0, 0].sigmoid().cpu().numpy(), candidates

    def _learn_from(self, frame: np.ndarray, box: np.ndarray, confidence: float) -> None:
        if confidence > max(self._usual_confidence, self._config.lost_below):
            self._remembered = self._dynamic_crops(frame, box)
        self._usual_confidence += _CONFIDENCE_RATE * (confidence - self._usual_confidence)
        self._frame_count += 1
        if self._remembered and self._frame_count % self._config.update_every == 0:
            self._refresh(*self._remembered)
            self._remembered = None

    def _refresh(self, template: np.ndarray, search: np.ndarray) -> None:
        (self._mixed_template,) = self._network.mix((self._template, self._embed(template)))
        self._earlier = self._embed(search) if self._network.config.dynamic_search else None

    def _dynamic_crops(self, frame: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = self._network.config
        template, _ = self._crop(frame, box, model.template_context, model.template_size)
        search, _ = self._crop(frame, box, model.search_context, model.search_size)
        return template, search

    def _crop(
        self, frame: np.ndarray, box: np.ndarray, context: float, side: int
    ) -> tuple[np.ndarray, np.ndarray]:
        region = boxes.with_context(box, context)
        if self._config.whole_pixels:
            region = np.trunc(region)
            return crops.crop_whole_pixels(frame, region, (side, side), self._fill), region
        return crops.crop(frame, region, (side, side), self._fill), region

    def _embed(self, crop: np.ndarray) -> Tensor:
        return self._network.embed(self._on_device(crop))[0]

    def _on_device(self, crop: np.ndarray) -> Tensor:
        return torch.from_numpy(crop)[None].to(self._network.mean.device)


def _as_rgb(frame: Frame) -> np.ndarray:
    if isinstance(frame, Image.Image):
        return to_rgb(frame)
    frame = np.asarray(frame)
    require(
        frame.dtype == np.uint8 and frame.ndim > 1 and frame.shape[2:] in ((), (3,), (4,)),
        f"a frame must be uint8 [height, width, 3], not {frame.dtype} {list(frame.shape)}",
    )
    return np.ascontiguousarray(np.dstack([frame] * 3) if frame.ndim == 2 else frame[..., :3])
