"""Online tracking: following targets through a video, a frame at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.special import expit
from torch import Tensor

from recipes.tracking import boxes, crops, decoding
from recipes.tracking.boxes import Size
from recipes.tracking.config import TrackerConfig
from recipes.tracking.cues import Appearance, Motion, describe
from recipes.tracking.loading import load_network
from recipes.tracking.networks.siamabc import SiamABC
from recipes.tracking.performance import Track, optimize_for_inference, track_on_cpu
from recipes.tracking.redetection import Found, Redetector
from toolkit import require
from toolkit.checkpoint import find_model
from toolkit.config import check_settings, override
from toolkit.data import to_rgb
from toolkit.performance import Performance

Frame = np.ndarray | Image.Image
Box = Sequence[float] | np.ndarray
MAX_TARGETS = 64
_CONFIDENCE_RATE = 0.1
# A box that is this similar to the target keeps its score.
_NEUTRAL_SIMILARITY = 0.7


@dataclass(frozen=True)
class Sighting:
    """The target's place in one frame.

    Args:
        box: x, y, width and height in pixels. While the target is lost, the best guess.
        confidence: The calibrated score of that box, from 0 to 1.
        lost: Whether the confidence is under the `lost_below` setting.
    """

    box: tuple[float, ...]
    confidence: float
    lost: bool


@dataclass
class _Target:
    """The tracker's state for one target."""

    box: np.ndarray
    template: Tensor
    anchor: Tensor
    """The first template, mixed with itself."""
    mixed_template: Tensor
    dynamic_search: Tensor | None
    redetector: Redetector
    appearance: Appearance
    motion: Motion = field(default_factory=Motion)
    mean_confidence: float = 1.0
    confident_crops: tuple[np.ndarray, np.ndarray] | None = None


class Tracker:
    """A tracker of one target or several. It keeps no frames, so its memory does not grow.

    Make one with `Tracker.load`. Call `init` on the first frame, and `update` on each later one.
    For several targets, call `init_all` and `update_all`.

    Args:
        network: A trained network, in eval mode and on its device.
        config: The inference settings.
        performance: The optimisations. Trackers that are given the same one share a CUDA graph.

    Example:
        >>> tracker = Tracker.load("fear-xs")
        >>> tracker.init(frames[0], (120, 80, 40, 90))
        >>> boxes = [tracker.update(frame).box for frame in frames[1:]]
    """

    def __init__(self, network: SiamABC, config: TrackerConfig, performance: Performance) -> None:
        self._network, self._config = network, config
        self._track_any_batch = track_on_cpu(network, config, performance)
        self._track = performance.graph(self._track_any_batch)
        self._targets: list[_Target] = []

    @classmethod
    def load(
        cls, model: str | Path, device: str | torch.device | None = None, **settings: Any
    ) -> "Tracker":
        """Load a trained tracker.

        Args:
            model: `fear-xs`, `siamabc-tiny`, `siamabc-small` or one's file; or a run, a checkpoint,
                an exported folder or a Hub id.
            device: Where it runs. By default the best device available.
            **settings: Override the model's `tracker` settings, as in `adaptation=0`.
        """
        network, config = load_network(find_model(model))
        config = override(config, {"tracker": settings})
        check_settings(config.tracker, "tracker.")
        config.check_adaptation()
        performance = replace(Performance.for_use(device), precision="fp32")
        return cls(optimize_for_inference(network, performance), config.tracker, performance)

    def init(self, frame: Frame, box: Box) -> Sighting:
        """Start tracking a new target, and return its box as a `Sighting`.

        Args:
            frame: A uint8 RGB array, `[height, width, 3]`, or a PIL image.
            box: The target's x, y, width and height, in pixels from the top-left corner.
        """
        return self.init_all(frame, [box])[0]

    def update(self, frame: Frame) -> Sighting:
        """Find the target in the next frame, searching around its last box.

        Args:
            frame: A uint8 RGB array, `[height, width, 3]`, or a PIL image.
        """
        if len(self._targets) > 1:
            raise RuntimeError("call update_all(frame) to track several targets")
        return self.update_all(frame)[0]

    @torch.inference_mode()
    def init_all(self, frame: Frame, boxes: Sequence[Box] | np.ndarray) -> list[Sighting]:
        """Start tracking new targets, in place of any earlier ones.

        Args:
            frame: A uint8 RGB array, or a PIL image.
            boxes: A box for each target, up to 64.
        """
        require(0 < len(boxes) <= MAX_TARGETS, f"give 1 to {MAX_TARGETS} boxes, not {len(boxes)}")
        frame = _as_rgb(frame)
        size = crops.size_of(frame)
        checked = [_as_box(box, size) for box in boxes]
        self._fill, self._size, self._frame_count = crops.mean_colour(frame), size, 0
        self._targets = [self._new_target(frame, box) for box in checked]
        return [Sighting(tuple(box.tolist()), 1.0, lost=False) for box in checked]

    @torch.inference_mode()
    def update_all(self, frame: Frame) -> list[Sighting]:
        """Find every target in the next frame, in one batch. No target affects another.

        Args:
            frame: A uint8 RGB array, or a PIL image. One of another size than the first is taken
                to show the same view, and its boxes are in its own pixels.
        """
        if not self._targets:
            raise RuntimeError("call init(frame, box) before update(frame)")
        frame = _as_rgb(frame)
        scale = np.tile(np.divide(crops.size_of(frame), self._size), 2)
        if (scale != 1).any():
            frame = np.array(Image.fromarray(frame).resize(self._size))
        self._frame_count += 1
        places = [(target, self._expected_box(target)) for target in self._targets]
        found = self._search(frame, places, self._track, self._config)
        moved = [self._move(frame, *pair) for pair in zip(self._targets, found, strict=True)]
        return [replace(one, box=tuple((scale * one.box).tolist())) for one in moved]

    def _move(self, frame: np.ndarray, target: _Target, found: Found) -> Sighting:
        """Update a target with what was found around its last box."""
        config = self._config
        is_confident = found.confidence >= config.lost_below
        target.motion.update((boxes.centre(found.box) - boxes.centre(target.box)) * is_confident)
        if config.redetect:
            search = partial(self._search_elsewhere, frame, target)
            found = target.redetector.revise(found, search, crops.size_of(frame))
        target.box, lost = found.box, found.confidence < config.lost_below
        # An unconfirmed re-detection must not become the template that judges it.
        if target.redetector.former_box is None:
            if found.parts is not None and found.confidence >= config.gone_below:
                target.appearance.update(found.parts)
            if config.dynamic_update:
                self._update_dynamic_template(target, frame, found.confidence)
        return Sighting(tuple(found.box.tolist()), found.confidence, lost)

    def _new_target(self, frame: np.ndarray, box: np.ndarray) -> _Target:
        model = self._network.config
        box = decoding.place_in_frame(box, crops.size_of(frame), self._config.whole_pixels)
        template_crop, search_crop = self._dynamic_crops(frame, box)
        template = self._embed(template_crop)
        mixed, dynamic_search = self._dynamic_features(template, template_crop, search_crop)
        redetector = Redetector(self._config, model.search_context, box)
        region = boxes.with_context(box, model.search_context)
        in_cells = boxes.to_crop(box, region, model.search_size // model.stride)
        features = self._embed(search_crop) if dynamic_search is None else dynamic_search
        appearance = Appearance(features[0].float().cpu().numpy(), in_cells)
        return _Target(box, template, mixed, mixed, dynamic_search, redetector, appearance)

    def _expected_box(self, target: _Target) -> np.ndarray:
        """Return the target's expected box in the next frame."""
        return target.box + np.pad(self._config.momentum * target.motion.expected, (0, 2))

    def _search_elsewhere(
        self, frame: np.ndarray, target: _Target, around: np.ndarray, favours_near: bool
    ) -> list[Found]:
        config = self._config if favours_near else replace(self._config, window_influence=0)
        # These batches vary too much for a CUDA graph.
        places = [(target, box) for box in around]
        return self._search(frame, places, self._track_any_batch, config)

    def _search(
        self,
        frame: np.ndarray,
        places: list[tuple[_Target, np.ndarray]],
        track: Track,
        config: TrackerConfig,
    ) -> list[Found]:
        """Return the best box and its confidence around each (target, box), in one batch."""
        model, side = self._network.config, self._network.config.search_size
        views = [self._crop(frame, box, model.search_context, side) for _, box in places]
        templates = [target.mixed_template for target, _ in places]
        templates += [target.anchor for target, _ in places if config.anchor]
        earlier = [t.dynamic_search for t, _ in places if t.dynamic_search is not None]
        searches = self._on_device(*(crop for crop, _ in views))
        logits, distances, features = track(
            torch.cat(templates),
            torch.cat(earlier) if earlier else None,
            searches,
            config.adaptation,
        )
        if config.anchor:
            # The batch's first half used the dynamic templates, and its second the first ones.
            logits = logits[: len(places)].lerp(logits[len(places) :], config.anchor)
            distances = distances[: len(places)].lerp(distances[len(places) :], config.anchor)
        outputs = (batch.float().cpu().numpy() for batch in (logits, distances, features))
        found = []
        for (target, last_box), (_, region), (logit,), reaches, maps in zip(
            places, views, *outputs, strict=True
        ):
            candidates = decoding.cell_boxes(reaches, model.stride)
            if config.appearance:
                similarity = target.appearance.similarity(maps, candidates / model.stride)
                logit = logit + config.appearance * (similarity - _NEUTRAL_SIMILARITY)
            scores = expit(logit.astype(float) - config.score_offset)
            last_sides = boxes.to_crop(last_box, region, side)[2:]
            box, confidence = decoding.choose_box(scores, candidates, last_sides, config)
            parts = describe(maps, box / model.stride) if config.appearance else None
            box = boxes.to_frame(box, region, side)
            box = decoding.place_in_frame(box, crops.size_of(frame), config.whole_pixels)
            found.append(Found(box, confidence, parts))
        return found

    def _update_dynamic_template(
        self, target: _Target, frame: np.ndarray, confidence: float
    ) -> None:
        """Switch to the latest frame of above-average confidence, every `update_every` frames."""
        # A wrong template would score the wrong target highly, and so end the re-detection.
        least = self._config.found_above if self._config.redetect else 0
        if confidence > max(target.mean_confidence, self._config.lost_below, least):
            target.confident_crops = self._dynamic_crops(frame, target.box)
        target.mean_confidence += _CONFIDENCE_RATE * (confidence - target.mean_confidence)
        if target.confident_crops and self._frame_count % self._config.update_every == 0:
            features = self._dynamic_features(target.template, *target.confident_crops)
            target.mixed_template, target.dynamic_search = features
            target.confident_crops = None

    def _dynamic_features(
        self, template: Tensor, template_crop: np.ndarray, search_crop: np.ndarray
    ) -> tuple[Tensor, Tensor | None]:
        """Return the first template mixed with a later one, and the later search features."""
        (mixed,) = self._network.mix((template, self._embed(template_crop)))
        return mixed, self._embed(search_crop) if self._network.config.dynamic_search else None

    def _dynamic_crops(self, frame: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        model = self._network.config
        template, _ = self._crop(frame, box, model.template_context, model.template_size)
        search, _ = self._crop(frame, box, model.search_context, model.search_size)
        return template, search

    def _crop(
        self, frame: np.ndarray, box: np.ndarray, context: float, side: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the square crop around `box`, and the region of the frame that it shows."""
        region = boxes.with_context(box, context)
        if self._config.whole_pixels:
            region = np.trunc(region)
            return crops.crop_whole_pixels(frame, region, (side, side), self._fill), region
        return crops.crop(frame, region, (side, side), self._fill), region

    def _embed(self, crop: np.ndarray) -> Tensor:
        return self._network.embed(self._on_device(crop))[0]

    def _on_device(self, *batch: np.ndarray) -> Tensor:
        return torch.from_numpy(np.stack(batch)).to(self._network.mean.device)


def _as_box(values: Box, size: Size) -> np.ndarray:
    box = np.asarray(values, float)
    require(box.shape == (4,), f"a box is x, y, width and height, not {box.tolist()}")
    require(
        np.isfinite(box).all() and boxes.is_usable(box, size),
        f"the box {','.join(f'{value:g}' for value in box)} must cover at least "
        f"{boxes.MIN_SIDE}×{boxes.MIN_SIDE} pixels of the {size[0]}×{size[1]} frame",
    )
    return box


def _as_rgb(frame: Frame) -> np.ndarray:
    if isinstance(frame, Image.Image):
        return to_rgb(frame)
    frame = np.asarray(frame)
    require(
        frame.dtype == np.uint8 and frame.ndim > 1 and frame.shape[2:] in ((), (3,), (4,)),
        f"a frame must be uint8 [height, width, 3], not {frame.dtype} {list(frame.shape)}",
    )
    return np.ascontiguousarray(np.dstack([frame] * 3) if frame.ndim == 2 else frame[..., :3])
