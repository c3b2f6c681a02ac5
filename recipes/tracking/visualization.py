"""Boxes drawn on frames, and plots of the success and precision curves."""

from collections.abc import Sequence

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from recipes.tracking import metrics
from recipes.tracking.config import Protocol
from recipes.tracking.inference import Sighting

_GREEN, _RED, _WHITE = (0, 255, 0), (255, 40, 40), (255, 255, 255)
_THUMBNAIL_HEIGHT = 150
_X_LABELS = ("overlap threshold", "centre error, pixels", "centre error, sizes")


def draw_sightings(
    frame: np.ndarray, sightings: Sequence[Sighting], scale: float = 1.0
) -> np.ndarray:
    """Return a copy with each box, times `scale`, and its confidence: green, or red while lost."""
    image, thickness = frame.copy(), max(round(max(frame.shape) / 400), 1)
    for number, sighting in enumerate(sightings, start=1):
        colour = _RED if sighting.lost else _GREEN
        box = [round(scale * value) for value in sighting.box]
        cv2.rectangle(image, box, colour, thickness)
        name = f"#{number} " * (len(sightings) > 1)
        label = f"{name}{sighting.confidence:.2f}" + " lost" * sighting.lost
        corner = (box[0], max(box[1] - 3 * thickness, 10 * thickness))
        cv2.putText(image, label, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.3 * thickness + 0.05, colour)
    return image


def thumbnail(frame: np.ndarray, sighting: Sighting, truth: np.ndarray) -> np.ndarray:
    """Return a small copy of the frame with the predicted box, and the ground truth in white."""
    scale = _THUMBNAIL_HEIGHT / len(frame)
    small = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if np.isfinite(truth).all():
        cv2.rectangle(small, [round(value) for value in scale * truth], _WHITE, 1)
    return draw_sightings(small, [sighting], scale)


def plot_curves(scores: Sequence[metrics.Scores], protocol: Protocol) -> np.ndarray:
    """Plot the overall curves as an RGB image, with each clip's in grey behind them."""
    overall = metrics.combine(scores, protocol)
    values, levels = metrics.summarise(overall, protocol), metrics.thresholds(protocol)
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, name, label in zip(figure.subplots(1, 3), levels, _X_LABELS, strict=True):
        axes.plot(levels[name], np.transpose([clip.curves[name] for clip in scores]), color="0.85")
        axes.plot(levels[name], overall.curves[name], linewidth=2.5)
        value = values["success_auc" if name == "success" else name]
        axes.set_title(f"{name.replace('_', ' ').capitalize()} ({protocol}): {value:.3f}")
        axes.set(xlabel=label, ylabel="share of frames", ylim=(0, 1.01), xmargin=0)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
