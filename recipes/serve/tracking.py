"""The tracking page."""

from pathlib import Path
from typing import Any

import av
import cv2
import gradio as gr
import numpy as np

from recipes.serve.page import Page, Updates, argument
from recipes.tracking import Tracker, open_video, track_video
from recipes.tracking.data.annotations import parse_box_flag
from recipes.tracking.data.scenes import PhotoClips
from toolkit import require
from toolkit.data import built_in_photos, rng_for

_MARK = (255, 0, 128)
Corner = tuple[int, int]


def build(page: Page) -> None:
    tracker, example = Tracker.load(page.model), page.new_path("example.mp4")
    example_box = _write_example(example)

    gr.Markdown("# Tracking\nClick two opposite corners of each target, and press **Track**.")
    video, corner = gr.State(), gr.State()
    with gr.Row():
        with gr.Column(min_width=300):
            frame = gr.Image(
                label="Mark the targets", interactive=False, buttons=[], height=400, elem_id="frame"
            )
            start = gr.Slider(1, 2, 1, step=1, label="Start at frame")
            boxes = gr.Textbox(label="Boxes as X,Y,W,H, one to a line", lines=2, interactive=True)
            with gr.Row():
                track_button = gr.Button("Track", variant="primary", min_width=100)
                clear_button = gr.Button("Clear the boxes", min_width=100)
            page.message.render()
        with gr.Column(min_width=300):
            result = gr.Video(label="Result", interactive=False, autoplay=True, height=400)
            downloads = gr.File(label="Boxes and confidences", interactive=False, elem_id="results")
            upload = page.upload("Your video")
    page.command.render()

    def show(path: Path, number: int, text: str, first_corner: Corner | None = None) -> Updates:
        require(path, "drop a video first")
        image = open_video(path)[int(number) - 1].copy()
        thickness = max(round(max(image.shape) / 300), 1)
        for box in _parse_boxes(text):
            cv2.rectangle(image, box.clip(-1e6, 1e6).round().astype(int).tolist(), _MARK, thickness)
        if first_corner:
            cv2.circle(image, first_corner, 2 * thickness, _MARK, -1)
        flags = [f"--box={line.replace(' ', '')}" for line in text.splitlines() if line.strip()]
        words = [argument(path), *flags, "--start", int(number), "-o", "tracked"]
        command = page.command_line("track", *words)
        return {frame: image, boxes: text, corner: first_corner} | command

    def open_file(path: str | Path, text: str = "") -> Updates:
        count = len(open_video(Path(path)))
        return show(Path(path), 1, text) | {
            video: Path(path),
            start: gr.Slider(maximum=max(count, 2), value=1, interactive=count > 1),
            result: None,
            downloads: None,
            page.message: f"{Path(path).name} has {count:,} frames.",
        }

    def click(
        path: Path, number: int, text: str, first: Corner | None, event: gr.SelectData
    ) -> Updates:
        x, y = map(int, event.index)
        if not first:
            return show(path, number, text, (x, y)) | {page.message: "Now the opposite corner."}
        box = f"{min(x, first[0])},{min(y, first[1])},{abs(x - first[0])},{abs(y - first[1])}"
        return show(path, number, f"{text}\n{box}".strip()) | {page.message: f"Marked {box}."}

    def track(path: Path, number: int, text: str, progress: Any = gr.Progress()) -> Updates:  # noqa: B008
        targets = _parse_boxes(text)
        require(targets, "there is no box yet. Click two opposite corners of the target")
        updates, frames = show(path, number, text), open_video(path)
        written = track_video(
            tracker,
            frames,
            targets,
            page.new_path("").resolve(),
            start=int(number),
            on_frame=lambda done, _: progress((done, len(frames)), unit="frames"),
        )
        count = f"{len(targets)} target{'s' * (len(targets) > 1)}"
        return updates | {
            result: next(str(file) for file in written if file.suffix == ".mp4"),
            downloads: [str(file) for file in written if file.suffix != ".mp4"],
            page.message: f"Tracked {count} through frames {number:,} to {len(frames):,}.",
        }

    page.on([page.blocks.load], lambda: open_file(example, example_box))
    page.on([upload.upload], open_file, [upload], frame)
    page.on([start.change, boxes.blur], show, [video, start, boxes])
    page.on([frame.select], click, [video, start, boxes, corner])
    page.on([clear_button.click], lambda path, number: show(path, number, ""), [video, start])
    page.on([track_button.click], track, [video, start, boxes], result)


def _parse_boxes(text: str) -> list[np.ndarray]:
    return [parse_box_flag(line) for line in text.splitlines() if line.strip()]


def _write_example(path: Path) -> str:
    """Write a clip like those that the demo learns from, and return its target's first box."""
    scene = PhotoClips(built_in_photos()).clip(0, rng_for(0, "example"))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 15)
        stream.width, stream.height = scene.track.size
        for image in scene.frames():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())
    return ",".join(str(round(value)) for value in scene.track.boxes[0])
