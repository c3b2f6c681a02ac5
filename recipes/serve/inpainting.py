"""The inpainting page. The browser paints on a reduced copy, and the server fills the photo."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
from PIL import Image

from recipes.inpainting import Inpainter, grow_hole
from recipes.inpainting.data.tiles import brick_wall
from recipes.serve.page import Page, Updates, argument
from toolkit import require
from toolkit.data import open_image, to_rgb

_CANVAS_SIDE = 1024
_PAINT = (255, 0, 128)
# This box on the canvas lies in the strip of the wall that the demo does not train on.
_EXAMPLE_HOLE = (560, 790, 800, 910)


@dataclass(frozen=True)
class Version:
    """The photo after some fills. A tab's history is a list of these, from the upload on."""

    photo: Path
    size: tuple[int, int]
    preview: Image.Image
    result_name: str
    mask: Path | None = None
    """The mask of all the fills up to this version."""

    @classmethod
    def open(cls, photo: Path, mask: Path | None = None) -> "Version":
        opened = open_image(photo)
        image, name = Image.fromarray(to_rgb(opened)), _result_name(photo, opened)
        scale = _CANVAS_SIDE / max(image.size)
        canvas = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        return cls(photo, image.size, image.resize(canvas, reducing_gap=3), name, mask)


def build(page: Page, generator_factory: str | None = None) -> None:
    inpainter = Inpainter.load(page.model, generator_factory=generator_factory)
    example = page.new_path("bricks.png")
    brick_wall().open().reduce(2).save(example)  # The demo learns it at this scale.

    gr.Markdown("# Inpainting\nPaint over what should go, and press **Fill**.")
    history = gr.State([])
    with gr.Row():
        with gr.Column(min_width=300):
            editor = gr.ImageEditor(
                label="Paint the hole",
                type="pil",
                format="png",
                sources=(),
                transforms=(),
                layers=False,
                buttons=[],
                brush=gr.Brush(40, ["#{:02x}{:02x}{:02x}".format(*_PAINT)], color_mode="fixed"),
                height=440,
                elem_id="editor",
            )
            growth = gr.Slider(0, 100, 0, step=1, label="Grow the mask, in the photo's pixels")
            with gr.Row():
                fill_button = gr.Button("Fill", variant="primary", min_width=100)
                undo_button = gr.Button("Undo the fill", min_width=100)
            page.message.render()
        with gr.Column(min_width=300):
            comparison = gr.ImageSlider(
                label="Before and after", format="png", buttons=[], height=440, max_height=440
            )
            with gr.Row():
                photo_download = gr.DownloadButton("Download the photo", min_width=100)
                mask_download = gr.DownloadButton("Download the mask", min_width=100)
            upload = page.upload("Your photo")
    page.command.render()

    def show(versions: list[Version], message: str) -> Updates:
        first, last = versions[0], versions[-1]
        photo, mask = (last.photo if last.mask else None), last.mask
        return {
            history: versions,
            editor: {"background": last.preview, "layers": [], "composite": None},
            comparison: (first.preview, last.preview),
            photo_download: gr.DownloadButton(value=photo, interactive=bool(mask)),
            mask_download: gr.DownloadButton(value=mask, interactive=bool(mask)),
            undo_button: gr.Button(interactive=bool(mask)),
            page.message: message,
        } | page.command_line("inpaint", argument(first.photo), "mask.png", "-o", first.result_name)

    def open_example() -> Updates:
        version = Version.open(example)
        stroke = Image.new("RGBA", version.preview.size)
        stroke.paste((*_PAINT, 255), _EXAMPLE_HOLE)
        painted = {"background": version.preview, "layers": [stroke], "composite": None}
        return show([version], "This example has a hole painted already.") | {editor: painted}

    def open_upload(path: str) -> Updates:
        version = Version.open(Path(path))
        return show([version], "{} is {}×{}.".format(version.photo.name, *version.size))

    def fill(versions: list[Version], canvas: dict[str, Any], pixels: float) -> Updates:
        require(versions, "drop a photo first")
        last = versions[-1]
        hole = _painted(canvas["layers"], last.size)
        require(hole.any(), "the mask is empty. Paint over what should go")
        hole = grow_hole(hole, int(pixels))
        photo, mask = page.new_path(versions[0].result_name), page.new_path("mask.png")
        inpainter.fill_file(last.photo, hole, photo)
        Image.fromarray(hole | np.array(Image.open(last.mask)) if last.mask else hole).save(mask)
        message = f"Filled {hole.sum():,} pixels. Paint again, undo, or download."
        return show([*versions, Version.open(photo, mask)], message)

    def undo(versions: list[Version]) -> Updates:
        require(len(versions) > 1, "there is no fill to undo")
        return show(versions[:-1], "The last fill is undone.")

    page.on([page.blocks.load], open_example)
    page.on([upload.upload], open_upload, [upload], comparison)
    page.on([fill_button.click], fill, [history, editor, growth], comparison)
    page.on([undo_button.click], undo, [history])


def _painted(layers: list[Image.Image], size: tuple[int, int]) -> np.ndarray:
    """Return the mask of the canvas's paint, at the photo's size."""
    hole = np.zeros(size[::-1], bool)
    for layer in layers:
        hole |= np.asarray(layer.getchannel("A").resize(size, Image.Resampling.BILINEAR)) > 63
    return hole


def _result_name(photo: Path, image: Image.Image) -> str:
    """Name the result in a lossless format, so that pixels outside the mask stay as they are."""
    needs_tiff = image.format == "TIFF" or image.mode in ("CMYK", "F")
    return f"{photo.stem.lstrip('-')}-filled.{'tif' if needs_tiff else 'png'}"
