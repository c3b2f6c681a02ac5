"""Online tracking: following one target through a video, a frame at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from recipes.tracking.config import TrackerConfig
from recipes.tracking.geometry import boxes, crops, decoding
from recipes.tracking.loading import load_network
from recipes.tracking.networks.siamabc import SiamABC
from recipes.tracking.performance import optimize_for_inference
from toolkit import require
from toolkit.checkpoint import find_model
from toolkit.config import check_settings, override
from toolkit.data import to_rgb
from toolkit.performance import Performance

Frame = np.ndarray | Image.Image
_CONFIDENCE_MOMENTUM = 0.1


@dataclass(frozen=True)
class Sighting:
    """Where the target is in one frame.

    Args:
        box: x, y, width and height in pixels. While the target is lost, the best guess.
        confidence: The network's score for that box, from 0 to 1.
        lost: Whether the confidence is under the `lost_below` setting.
    """

    box: tuple[float, ...]
    confidence: float
    lost: bool


class Tracker:
    """A single-object tracker. It keeps no frames, so its memory does not grow with the video.

    Make one with `Tracker.load`. Call `init` on the first frame, and `update` on each later one.

    Args:
        network: A trained network, in eval mode and on its device.
        config: The inference settings.
        plain: Run eagerly, without a CUDA graph.

    Example:
        >>> tracker = Tracker.load("runs/tracker/small-photos")
        >>> tracker.init(frames[0], (120, 80, 40, 90))
        >>> boxes = [tracker.update(frame).box for frame in frames[1:]]
    """

    def __init__(self, network: SiamABC, config: TrackerConfig, plain: bool = False) -> None:
        self._network, self._config = network, config
        self._track = Performance(network.mean.device, plain).graph(network.track)
        self._box: np.ndarray | None = None

    @classmethod
    def load(
        cls, model: str | Path, device: str | torch.device | None = None, **settings: Any
    ) -> "Tracker":
        """Load a trained tracker.

        Args:
            model: A run, a checkpoint, an exported folder, a Hub id, or a checkpoint of the
                original program.
            device: Where it runs. By default the best device available.
            **settings: Override the model's `tracker` settings, as in `adaptation=0`.
        """
        network, config = load_network(find_model(model))
        config = override(config, {"tracker": settings})
        check_settings(config.tracker, "tracker.")
        return cls(optimize_for_inference(network, Performance.for_use(device)), config.tracker)

    @torch.inference_mode()
    def init(self, frame: Frame, box: Sequence[float] | np.ndarray) -> Sighting:
        """Start tracking a new target, and return its box as a `Sighting`.

        Args:
            frame: A uint8 RGB array, `[height, width, 3]`, or a PIL image.
            box: The target's x, y, width and height, in pixels from the top-left corner.
        """
        frame, box = _as_rgb(frame), np.asarray(box, float)
        size = width, height = crops.size_of(frame)
        require(box.shape == (4,), f"a box is x, y, width and height, not {box.tolist()}")
        require(
            np.isfinite(box).all() and boxes.is_usable(box, size),
            f"the box {','.join(f'{value:g}' for value in box)} must cover at least "
            f"{boxes.MIN_SIDE}×{boxes.MIN_SIDE} pixels of the {width}×{height} frame",
        )
        self._box = decoding.place_in_frame(box, size, self._config.whole_pixels)
        self._fill = crops.mean_colour(frame)
        self._frame_count, self._mean_confidence = 0, 1.0
        self._confident_crops: tuple[np.ndarray, np.ndarray] | None = None
        template, search = self._dynamic_crops(frame, self._box)
        self._template = self._embed(template)
        self._set_dynamic_crops(template, search)
        return Sighting(tuple(box.tolist()), 1.0, lost=False)

    @torch.inference_mode()
    def update(self, frame: Frame) -> Sighting:
        """Find the target in the next frame, searching around its last box.

        Args:
            frame: A uint8 RGB array, `[height, width, 3]`, or a PIL image.
        """
        if self._box is None:
            raise RuntimeError("call init(frame, box) before update(frame)")
        frame, config, model = _as_rgb(frame), self._config, self._network.config
        side = model.search_size
        search, region = self._crop(frame, self._box, model.search_context, side)
        inputs = self._mixed_template, self._dynamic_search, self._on_device(search)
        logits, distances = self._track(*inputs, config.adaptation)
        scores = logits[0, 0].sigmoid().cpu().numpy()
        candidates = decoding.cell_boxes(distances[0].cpu().numpy(), model.stride)
        last_sides = boxes.to_crop(self._box, region, side)[2:]
        box, confidence = decoding.choose_box(scores, candidates, last_sides, config)
        box = boxes.to_frame(box, region, side)
        self._box = decoding.place_in_frame(box, crops.size_of(frame), config.whole_pixels)
        if config.dynamic_update:
            self._update_dynamic_template(frame, self._box, confidence)
        return Sighting(tuple(self._box.tolist()), confidence, confidence < config.lost_below)

    def _update_dynamic_template(
        self, frame: np.ndarray, box: np.ndarray, confidence: float
    ) -> None:
        """Every `update_every` frames, switch to the latest frame of above-average confidence."""
        if confidence > max(self._mean_confidence, self._config.lost_below):
            self._confident_crops = self._dynamic_crops(frame, box)
        self._mean_confidence += _CONFIDENCE_MOMENTUM * (confidence - self._mean_confidence)
        self._frame_count += 1
        if self._confident_crops and self._frame_count % self._config.update_every == 0:
            self._set_dynamic_crops(*self._confident_crops)
            self._confident_crops = None

    def _set_dynamic_crops(self, template: np.ndarray, search: np.ndarray) -> None:
        (self._mixed_template,) = self._network.mix((self._template, self._embed(template)))
        self._dynamic_search = self._embed(search) if self._network.config.dynamic_search else None

    def _dynamic_crops(self, frame: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = self._network.config
        template, _ = self._crop(frame, box, model.template_context, model.template_size)
        search, _ = self._crop(frame, box, model.search_context, model.search_size)
        return template, search

    def _crop(
        self, frame: np.ndarray, box: np.ndarray, context: float, side: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The square crop around `box`, and the region of the frame that it shows."""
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
