"""Measuring a model or a training step: arithmetic, time and memory."""

from toolkit.speed.measure import measure_speed, measure_step
from toolkit.speed.report import Speed, hardware, plot, table, versions

__all__ = ["Speed", "hardware", "measure_speed", "measure_step", "plot", "table", "versions"]
