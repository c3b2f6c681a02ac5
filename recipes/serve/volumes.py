"""The segmentation page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
import matplotlib
import nibabel
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from recipes.serve.page import Changes, Job, Page, State, View
from recipes.volumes import Segmenter
from recipes.volumes.data.scans import NIFTI_SUFFIXES, Scan
from recipes.volumes.data.sources import phantom
from recipes.volumes.visualization import to_grey, to_scale
from toolkit import logger, require

# Each plane has the patient's directions at the picture's left, right, top and bottom.
_PLANES = {
    "sagittal": ("back", "front", "head", "feet"),
    "coronal": ("left", "right", "head", "feet"),
    "axial": ("left", "right", "front", "back"),
}
_VIEW_SIDE, _MARGIN = 384, 56
_COLOURS = ("blue", "orange", "green", "red", "purple", "brown", "pink", "gray", "olive", "cyan")
# The demo trains and validates on the first 30 phantoms.
_UNSEEN_PHANTOM = 100


@dataclass(frozen=True)
class Study(State):
    """A scan as it is shown, in RAS order."""

    grey: np.ndarray | None = None
    spacing: tuple[float, ...] = ()
    sagittal: int = 0
    coronal: int = 0
    axial: int = 0
    labels: Any = None
    """The label map. It and the table's rows count only while there are results."""
    rows: Any = None


class SegmentationPage(Page[Study]):
    empty, takes = Study(), "NIfTI scan"

    def lay_out(self) -> None:
        self.segmenter = Segmenter.load(self.model, self.options.get("config"))
        config, self.example = self.segmenter.config, self.new_path("phantom.nii.gz")
        image = np.stack([phantom(_UNSEEN_PHANTOM)[0]] * config.channels, -1).squeeze()
        nibabel.Nifti1Image(image, np.eye(4)).to_filename(self.example)
        self.colours = {
            x: _COLOURS[n % len(_COLOURS)] for n, x in enumerate(config.labels.values())
        }
        gr.Markdown("# Segmentation\nPress **Segment**. Left and right are the patient's own.")
        self.views = {}
        with gr.Row():
            for plane in _PLANES:
                with gr.Column(min_width=260):
                    name = plane.title()
                    self.views[plane] = gr.Image(label=name, format="png", buttons=[], height=360)
                    self.controls[plane] = gr.Slider(0, 1, 0, step=1, label=f"{name} slice")
        with gr.Row():
            with gr.Column(min_width=300):
                self.add_run_buttons("Segment")
                self.add_upload()
            with gr.Column(min_width=300):
                self.download = gr.DownloadButton("Download the label map")
                headers = ["Structure", "Colour", "Volume, ml"]
                self.table = gr.Dataframe(headers=headers, elem_id="volumes")

    def open(self, path: Path) -> Changes:
        # The other formats' headers can name any file on this machine as their voxels.
        is_nifti = path.name.lower().endswith(NIFTI_SUFFIXES)
        require(is_nifti, f"{path} is not NIfTI. For other formats, use `steadyloop segment`")
        scan = Scan.open(path)
        self.segmenter.require_fit(scan)
        if not (scan.nifti.header["sform_code"] or scan.nifti.header["qform_code"]):
            logger.warning(f"{path} states no orientation, so the marked directions are a guess")
        return dict(zip(_PLANES, (side // 2 for side in scan.shape), strict=True)) | {
            "grey": (255 * to_grey(scan.intensities()[0])).astype(np.uint8),
            "spacing": scan.spacing,
            "status": f"{path.name} has {'×'.join(map(str, scan.shape))} voxels.",
        }

    def run(self, state: Study, job: Job) -> Changes:
        out, values = self.new_path(_result_name(state)), self.segmenter.config.labels
        self.segmenter(str(state.file)).to_filename(out)
        labels = Scan.open(out).labels()
        rows = [
            [name, self.colours.get(values.get(name, 0), ""), f"{volume:,.2f}"]
            for name, volume in self.segmenter.volumes(out).items()
        ]
        status = f"Segmented {state.name}. This is for research, not for diagnosis."
        # In each plane, go to the slice that has the most labels.
        slices = [int((labels > 0).sum(others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]
        moves = dict(zip(_PLANES, slices, strict=True)) if labels.any() else {}
        return moves | {"results": (out,), "labels": labels, "rows": rows, "status": status}

    def draw(self, state: Study) -> View:
        out = next(map(str, state.results), None)
        view: View = {
            self.download: {"value": out, "interactive": bool(out)},
            self.table: {"value": state.rows if out else []},
        }
        for axis, plane in enumerate(_PLANES):
            last = 0 if state.grey is None else state.grey.shape[axis] - 1
            view[self.controls[plane]] = {"maximum": max(last, 1), "interactive": last > 0}
            view[self.views[plane]] = {"value": self._slice(state, axis, plane)}
        return view

    def commands(self, state: Study) -> list[list[Any]]:
        return [["segment", self.input_of(state), "-o", _result_name(state)]]

    def _slice(self, state: Study, axis: int, plane: str) -> Image.Image | None:
        """Draw one slice to scale, with the patient's directions around it."""
        if state.grey is None:
            return None
        rgb = state.grey.take(getattr(state, plane), axis)[..., None].repeat(3, -1) / 255
        if state.results:
            labels = state.labels.take(getattr(state, plane), axis)
            for value, colour in self.colours.items():
                tint = matplotlib.colors.to_rgb(f"tab:{colour}")
                rgb[labels == value] = (rgb[labels == value] + tint) / 2
        scaled = to_scale(rgb, np.delete(state.spacing, axis).tolist(), _VIEW_SIDE)
        image = ImageOps.expand(Image.fromarray(scaled), _MARGIN)
        (x, y), edge = (side // 2 for side in image.size), _MARGIN // 2
        places = (edge, y), (2 * x - edge, y), (x, edge), (x, 2 * y - edge)
        for place, word in zip(places, _PLANES[plane], strict=True):
            ImageDraw.Draw(image).text(place, word, "yellow", anchor="mm", font_size=21)
        return image


def _result_name(state: Study) -> str:
    return f"{state.stem.removesuffix('.nii')}-labels.nii.gz"


PAGE = SegmentationPage
