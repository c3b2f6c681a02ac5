"""The segmentation page."""

from dataclasses import dataclass, replace
from pathlib import Path

import gradio as gr
import matplotlib
import nibabel
import numpy as np

from recipes.serve.page import Page, Updates, argument
from recipes.volumes import Segmenter
from recipes.volumes.data.scans import NIFTI_SUFFIXES, Scan
from recipes.volumes.data.sources import phantom
from recipes.volumes.visualization import to_grey, to_scale
from toolkit import require

_PLANES = ("Sagittal", "Coronal", "Axial")
_VIEW_SIDE = 384
_COLOURS = ("blue", "orange", "green", "red", "purple", "brown", "pink", "gray", "olive", "cyan")
# The demo trains and validates on the first 30 phantoms.
_UNSEEN_PHANTOM = 100


@dataclass(frozen=True)
class Study:
    """A scan as it is shown, in RAS order."""

    path: Path
    grey: np.ndarray
    spacing: tuple[float, ...]
    labels: np.ndarray | None = None


def build(page: Page, config: str | None = None) -> None:
    segmenter, example = Segmenter.load(page.model, config), page.new_path("phantom.nii.gz")
    image = np.stack([phantom(_UNSEEN_PHANTOM)[0]] * segmenter.config.channels, -1).squeeze()
    nibabel.Nifti1Image(image, np.eye(4)).to_filename(example)
    structures = segmenter.config.labels
    colours = {value: _COLOURS[n % len(_COLOURS)] for n, value in enumerate(structures.values())}

    gr.Markdown("# Segmentation\nPress **Segment**, and move through the slices.")
    study, views, sliders = gr.State(), [], []
    with gr.Row():
        for plane in _PLANES:
            with gr.Column(min_width=260):
                views.append(gr.Image(label=plane, format="png", buttons=[], height=320))
                sliders.append(gr.Slider(0, 1, step=1, label=f"{plane} slice"))
    with gr.Row():
        with gr.Column(min_width=300):
            segment_button = gr.Button("Segment", variant="primary")
            page.message.render()
            upload = page.upload("Your NIfTI scan")
        with gr.Column(min_width=300):
            download = gr.DownloadButton("Download the label map")
            table = gr.Dataframe(headers=["Structure", "Colour", "Volume, ml"], elem_id="volumes")
    page.command.render()

    def show(shown: Study, *slices: int) -> Updates:
        require(shown, "drop a scan first")
        return {view: _view(shown, axis, slices[axis], colours) for axis, view in enumerate(views)}

    def show_at(shown: Study, slices: list[int]) -> Updates:
        updates = show(shown, *slices) | {study: shown}
        for slider, side, index in zip(sliders, shown.grey.shape, slices, strict=True):
            updates[slider] = gr.Slider(maximum=max(side - 1, 1), value=index)
        return updates | page.command_line("segment", argument(shown.path), "-o", "labels.nii.gz")

    def open_file(path: str | Path) -> Updates:
        # The other formats' headers can name any file on this machine as their voxels.
        is_nifti = str(path).lower().endswith(NIFTI_SUFFIXES)
        require(is_nifti, f"{path} is not NIfTI. For other formats, use `steadyloop segment`")
        scan = Scan.open(Path(path))
        grey = (255 * to_grey(scan.intensities()[0])).astype(np.uint8)
        return show_at(Study(Path(path), grey, scan.spacing), [n // 2 for n in scan.shape]) | {
            table: [],
            download: gr.DownloadButton(value=None, interactive=False),
            page.message: f"{Path(path).name} has {'×'.join(map(str, scan.shape))} voxels.",
        }

    def segment(shown: Study) -> Updates:
        require(shown, "drop a scan first")
        out = page.new_path("labels.nii.gz")
        segmenter(shown.path).to_filename(out)
        labels = Scan.open(out).labels()
        rows = [
            [name, colours.get(structures.get(name, 0), ""), f"{volume:,.2f}"]
            for name, volume in segmenter.volumes(out).items()
        ]
        # In each plane, go to the slice that has the most labels.
        slices = [int((labels > 0).sum(others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]
        return show_at(replace(shown, labels=labels), slices) | {
            table: rows,
            download: gr.DownloadButton(value=out, interactive=True),
            page.message: f"Segmented {shown.path.name}. This is for research, not for diagnosis.",
        }

    page.on([page.blocks.load], lambda: open_file(example))
    page.on([upload.upload], open_file, [upload], views)
    page.on([slider.input for slider in sliders], show, [study, *sliders])
    page.on([segment_button.click], segment, [study], views)


def _view(study: Study, axis: int, index: int, colours: dict[int, str]) -> np.ndarray:
    """Draw one slice to scale, with superior or anterior up, and anterior or right to the right."""
    rgb = study.grey.take(int(index), axis, mode="clip")[..., None].repeat(3, -1) / 255
    if study.labels is not None:
        labels = study.labels.take(int(index), axis, mode="clip")
        for value, colour in colours.items():
            tint = matplotlib.colors.to_rgb(f"tab:{colour}")
            rgb[labels == value] = (rgb[labels == value] + tint) / 2
    return to_scale(rgb, np.delete(study.spacing, axis).tolist(), _VIEW_SIDE)
