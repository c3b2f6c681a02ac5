"""Measuring a model or a training step: arithmetic, time and memory."""

from toolkit.speed.measure import measure_speed, measure_step
from toolkit.speed.report import Speed

__all__ = ["Speed", "measure_speed", "measure_step"]
