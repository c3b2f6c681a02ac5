"""The tracking page."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import cv2
import gradio as gr
import numpy as np
from PIL import Image

from recipes.serve import widgets
from recipes.serve.page import Changes, Job, Page, State, Tab, View
from recipes.tracking import Tracker, open_video, track_video
from recipes.tracking.boxes import MIN_SIDE
from recipes.tracking.data.annotations import parse_box
from recipes.tracking.data.scenes import PhotoClips
from toolkit import UserError, require
from toolkit.data import built_in_photos, rng_for

# A pointer that moves less than this share of the picture has clicked, not dragged.
_SLIP = 0.02


@dataclass(frozen=True)
class Clip(State):
    video: Any = ()
    frame: Callable[[int], tuple[Image.Image, tuple[int, int]]] | None = None
    """A function from a frame's number to its preview and its full size."""
    start: int = 1
    text: str = ""
    """The boxes, as they were typed."""
    corner: np.ndarray | None = None
    """The first corner of a box that is being marked."""


class TrackingPage(Page[Clip]):
    empty, takes = Clip(), "video"

    def lay_out(self) -> None:
        self.tracker, self.example = Tracker.load(self.model), self.new_path("example.mp4")
        self.example_box = _write_example(self.example)
        gr.Markdown("# Tracking\nClick two opposite corners of each target, and press **Track**.")
        with gr.Row():
            with gr.Column(min_width=300):
                self.canvas = widgets.canvas("frame")
                self.controls["start"] = gr.Slider(1, 2, 1, step=1, label="Start at frame")
                self.boxes = gr.Textbox(label="Boxes as X,Y,W,H, one to a line", lines=2)
                self.clear = gr.Button("Clear the boxes")
                self.add_run_buttons("Track")
            with gr.Column(min_width=300):
                self.movie = gr.Video(label="Result", interactive=False, autoplay=True, height=400)
                self.tables = gr.File(label="Boxes and confidences", elem_id="results")
                self.add_upload()

    def listen(self) -> None:
        self.on(self.canvas.input, lambda tab, event: self.mark(tab, event.points))
        self.on(self.boxes.input, lambda tab, text: self.edit(tab, text=text), self.boxes)
        self.on(self.clear.click, lambda tab, _: self.edit(tab, text="", corner=None))

    def open(self, path: Path) -> Changes:
        video = open_video(path)

        @lru_cache(1)
        def frame(number: int) -> tuple[Image.Image, tuple[int, int]]:
            image = Image.fromarray(video[number - 1])
            return widgets.preview(image), image.size

        status = "{} has {:,} frames of {}×{}.".format(path.name, len(video), *frame(1)[1])
        text = self.example_box if path == self.example else ""
        return {"video": video, "frame": frame, "text": text, "status": status}

    def mark(self, tab: Tab, points: list[list[float]]) -> None:
        """Take a click as one corner of a box, and a drag as both."""
        state, ends = tab.state, np.clip([points[0], points[-1]], 0, 1)
        require(state.frame, "no video is open. Drop one first")
        first, last = (ends * state.frame(state.start)[1]).round().astype(int)
        if np.ptp(ends, axis=0).max() < _SLIP:
            first, last = state.corner, first
        if first is None:
            return self.edit(tab, corner=last, status="Now click the opposite corner.")
        if abs(last - first).min() < MIN_SIDE:
            return self.edit(tab, corner=None, status="That box has no size. Mark it again.")
        box = _box_text(np.r_[np.minimum(first, last), abs(last - first)])
        text = f"{state.text.strip()}\n{box}".strip()
        return self.edit(tab, corner=None, text=text, status=f"Marked {box}.")

    def run(self, state: Clip, job: Job) -> Changes:
        boxes, count = _boxes(state.text), len(state.video)
        require(boxes, "there is no box yet. Click two opposite corners of the target")

        def on_frame(number: int, _: object) -> None:
            job.progress = f"Tracking frame {number:,} of {count:,}…"
            job.stop_if_asked()

        out = self.new_path("tracked")
        written = track_video(
            self.tracker, state.video, boxes, out, start=state.start, on_frame=on_frame
        )
        targets = f"{len(boxes)} target{'s' * (len(boxes) > 1)}"
        status = f"Tracked {targets} through frames {state.start:,} to {count:,} of {state.name}."
        return {"results": tuple(written), "status": status}

    def draw(self, state: Clip) -> View:
        *tables, movie = [*map(str, state.results)] or [""]
        count = len(state.video)
        return {
            self.canvas: {"value": {"url": _marked_frame(state)}},
            self.controls["start"]: {"maximum": max(count, 2), "interactive": count > 1},
            self.boxes: {"value": state.text},
            self.movie: {"value": movie or None},
            self.tables: {"value": tables or None, "visible": bool(tables)},
        }

    def commands(self, state: Clip) -> list[list[Any]]:
        flags = [f"--box={_box_text(box)}" for box in _boxes(state.text)]
        words = ["track", self.input_of(state), *flags, "--start", state.start, "-o", "tracked"]
        return [words] if flags else []


def _boxes(text: str) -> list[np.ndarray]:
    boxes = []
    for line in filter(str.strip, text.splitlines()):
        try:
            boxes.append(parse_box(line))
        except ValueError:
            raise UserError(f"a box is four numbers, X,Y,W,H, not {line!r}") from None
        require(min(boxes[-1][2:]) >= MIN_SIDE, f"the box {line.strip()} has no size")
    return boxes


def _box_text(box: np.ndarray) -> str:
    return ",".join(f"{value:.15g}" for value in box)


def _marked_frame(state: Clip) -> str | None:
    if not state.frame:
        return None
    preview, size = state.frame(state.start)
    image, scale = np.array(preview), max(preview.size) / max(size)
    for line in state.text.splitlines():
        with suppress(UserError):  # The page's message reports it.
            for box in _boxes(line):
                rectangle = (box * scale).clip(-1e6, 1e6).round().astype(int).tolist()
                cv2.rectangle(image, rectangle, widgets.MARK, 3)
    if state.corner is not None:
        cv2.circle(image, (state.corner * scale).astype(int).tolist(), 7, widgets.MARK, -1)
    return widgets.data_url(Image.fromarray(image))


def _write_example(path: Path) -> str:
    """Write a clip like those that the demo learns from, and return its target's first box."""
    scene = PhotoClips(built_in_photos()).clip(0, rng_for(0, "example"))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 15)
        stream.width, stream.height = scene.track.size
        for image in scene.frames():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    return _box_text(scene.track.boxes[0].round())


PAGE = TrackingPage
