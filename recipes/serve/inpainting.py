"""The inpainting page. The user paints on a reduced copy, and the photo itself is filled."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import gradio as gr
import numpy as np
from PIL import Image

from recipes.inpainting import Inpainter, grow_hole
from recipes.inpainting.data.tiles import brick_wall
from recipes.inpainting.picture import Picture
from recipes.serve import widgets
from recipes.serve.page import Changes, Job, Page, State, Tab, View
from toolkit import require
from toolkit.data import to_rgb

_HOLE, _GUIDE, _ERASER = "Hole", "Guide", "Eraser"
_GUIDE_WIDTH = 6


class Stroke(NamedTuple):
    tool: str
    width: int
    """In the preview's pixels."""
    points: list[list[float]]
    """As shares of the photo's width and height."""


# This lies in the strip of the wall that the demo does not train on.
_EXAMPLE_STROKE = Stroke(_HOLE, 120, [[0.6, 0.83], [0.73, 0.83]])


class Fill(NamedTuple):
    photo: Path
    preview: Image.Image
    mask: Path
    guide: Path | None
    strokes_used: int
    """How many of the strokes this fill and those before it have used."""


@dataclass(frozen=True)
class Retouch(State):
    original: Any = None
    """The preview of the photo as it was opened."""
    size: tuple[int, int] = (1, 1)
    suffix: str = ""
    strokes: tuple[Stroke, ...] = ()
    fills: tuple[Fill, ...] = ()
    tool: str = _HOLE
    brush: int = 40
    growth: int = 0

    @property
    def preview(self) -> Image.Image:
        return self.fills[-1].preview if self.fills else self.original

    @property
    def stroke_width(self) -> int:
        return _GUIDE_WIDTH if self.tool == _GUIDE else self.brush

    @property
    def new_strokes(self) -> tuple[Stroke, ...]:
        return self.strokes[self.fills[-1].strokes_used if self.fills else 0 :]

    def painted(self, size: tuple[int, int], tool: str = _HOLE) -> np.ndarray:
        """Return the mask of a tool's new strokes, at any size."""
        mask, scale = np.zeros(size[::-1], np.uint8), max(size) / max(self.original.size)
        for stroke in self.new_strokes:
            if stroke.tool in (tool, _ERASER):
                line = np.multiply([*stroke.points, stroke.points[-1]], size).astype(np.int32)
                width = max(round(stroke.width * scale), 1)
                cv2.polylines(mask, [line], False, [int(stroke.tool == tool)], width)
        return mask > 0


class InpaintingPage(Page[Retouch]):
    empty, takes = Retouch(), "photo"

    def lay_out(self) -> None:
        factory = self.options.get("generator_factory")
        self.inpainter = Inpainter.load(self.model, generator_factory=factory)
        self.example = self.new_path("bricks.png")
        brick_wall().open().reduce(2).save(self.example)  # The demo learns it at this scale.
        tools = [_HOLE, *[_GUIDE] * self.inpainter.uses_structure, _ERASER]
        hint = " With **Guide**, draw lines for the fill to follow." * (_GUIDE in tools)
        gr.Markdown(f"# Inpainting\nPaint over what should go, and press **Fill**.{hint}")
        with gr.Row():
            with gr.Column(min_width=300):
                self.canvas = widgets.canvas("editor")
                self.add_run_buttons("Fill")
                with gr.Row():
                    self.undo_stroke = gr.Button("Undo the stroke", min_width=100)
                    self.undo_fill = gr.Button("Undo the fill", min_width=100)
                self.controls = {
                    "tool": gr.Radio(tools, value=_HOLE, show_label=False),
                    "brush": gr.Slider(1, 200, self.empty.brush, step=1, label="Brush size"),
                    "growth": gr.Slider(0, 100, 0, step=1, label="Grow the mask, in photo pixels"),
                }
            with gr.Column(min_width=300):
                label = "Before on the left, after on the right"
                self.comparison = gr.ImageSlider(
                    label=label, buttons=[], height=440, max_height=440
                )
                self.download = gr.DownloadButton("Download the photo")
                self.add_upload()

    def listen(self) -> None:
        self.on(self.canvas.input, lambda tab, event: self.paint(tab, event.points))
        self.on(self.undo_stroke.click, lambda tab, _: self.undo(tab, "strokes"))
        self.on(self.undo_fill.click, lambda tab, _: self.undo(tab, "fills"))

    def open(self, path: Path) -> Changes:
        picture, is_example = Picture.open(path), path == self.example
        image, depth = picture.image, getattr(picture.deep, "dtype", np.uint16)
        # The result's format is lossless, so that pixels outside the mask stay as they are.
        needs_tiff = image.mode in ("CMYK", "LAB") or depth != np.uint16
        status = "{} is {}×{}.".format(path.name, *image.size)
        return {
            "original": _preview(picture),
            "size": image.size,
            "suffix": ".tif" if needs_tiff or "tif" in picture.suffix.lower() else ".png",
            "strokes": (_EXAMPLE_STROKE,) * is_example,
            "status": "This example has a hole painted already." if is_example else status,
        }

    def paint(self, tab: Tab, points: list[list[float]]) -> None:
        stroke = Stroke(tab.state.tool, tab.state.stroke_width, points)
        self.edit(tab, strokes=(*tab.state.strokes, stroke), status="")

    def undo(self, tab: Tab, kind: str) -> None:
        """Take back the last of the `strokes` or `fills`. A fill's strokes are then new again."""
        self.stop(tab)
        if kind == "fills" or tab.state.new_strokes:
            self.edit(tab, **{kind: getattr(tab.state, kind)[:-1]}, status="Undone.")

    def run(self, state: Retouch, job: Job) -> Changes:
        hole = grow_hole(state.painted(state.size), state.growth)
        require(hole.any(), "the mask is empty. Paint over what should go")
        require(not hole.all(), "the mask covers the whole photo. Erase some, or grow it less")
        # The last result is read from its file, as the next command in the chain reads it.
        source = state.fills[-1].photo if state.fills else str(state.file)
        mask, lines = self._saved(hole, "mask"), state.painted(state.size, _GUIDE)
        guide = self._saved(lines, "guide") if lines.any() else None
        filled = self.inpainter.fill(Picture.open(source), hole, guide=guide)
        filled.save(photo := self.new_path(f"{state.stem}-filled{state.suffix}"))
        fills = (*state.fills, Fill(photo, _preview(filled), mask, guide, len(state.strokes)))
        status = f"Filled {hole.sum():,} pixels. Paint again, undo, or download."
        return {"fills": fills, "status": status}

    def draw(self, state: Retouch) -> View:
        photo = str(state.fills[-1].photo) if state.fills else None
        url = widgets.data_url(_with_paint(state)) if state.file else None
        # The count makes the canvas drop its own trace of a stroke that changed nothing.
        canvas = {"url": url, "brush": state.stroke_width, "count": len(state.strokes)}
        return {
            self.canvas: {"value": canvas},
            self.comparison: {"value": photo and (state.original, state.preview)},
            self.download: {"value": photo, "interactive": bool(photo)},
            self.undo_stroke: {"interactive": bool(state.new_strokes)},
            self.undo_fill: {"interactive": bool(photo)},
        }

    def commands(self, state: Retouch) -> list[list[Any]]:
        sources = [self.input_of(state), *(fill.photo.name for fill in state.fills)]
        return [
            ["inpaint", source, mask, "-o", photo.name, *(("--guide", guide) if guide else ())]
            for source, (photo, _, mask, guide, _) in zip(sources, state.fills, strict=False)
        ]

    def _saved(self, pixels: np.ndarray, kind: str) -> Path:
        # A browser would rename a second download of one name, and the command would miss it.
        path = self.new_path(f"{kind}-{secrets.token_hex(3)}.png")
        Image.fromarray(pixels).save(path)
        return path


def _preview(picture: Picture) -> Image.Image:
    return widgets.preview(Image.fromarray(to_rgb(picture.image)))


def _with_paint(state: Retouch) -> Image.Image:
    """Tint the hole on the preview, and its growth more lightly, and draw the guide."""
    image, hole = state.preview.copy(), state.painted(state.preview.size)
    grown = grow_hole(hole, round(state.growth * max(image.size) / max(state.size)))
    for mask in (grown, hole):
        image.paste(widgets.MARK, mask=Image.fromarray(mask * np.uint8(100)))
    image.paste("white", mask=Image.fromarray(state.painted(image.size, _GUIDE)))
    return image


PAGE = InpaintingPage
