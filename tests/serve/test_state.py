"""The pages' states, without a browser."""

import pkgutil
from pathlib import Path

import gradio as gr
import nibabel
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from recipes.serve.page import Tab
from tests.formats import releases


def open_tab(domain, recipe, path, model=None):
    model = str(model or releases.HERE / "0.1.0" / recipe / "export")
    with gr.Blocks(analytics_enabled=False):
        page = pkgutil.resolve_name(f"recipes.serve.{domain}:PAGE")(model, Path.cwd())
    tab = Tab(page.empty)
    page.respond(tab, lambda: page.open_file(tab, Path(path).absolute(), path))
    assert not tab.error
    return page, tab


def run(page, tab):
    page.respond(tab, lambda: (page.start(tab), tab.job.future.exception()))
    assert not tab.error


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
def test_a_deep_tiff_keeps_its_depth_and_xmp_through_two_fills(dtype):
    noise = np.random.default_rng(0).random((64, 96, 3))
    pixels, xmp = (noise * (65535 if dtype == np.uint16 else 1)).astype(dtype), b"<x>mine</x>"
    tifffile.imwrite("deep.tif", pixels, photometric="rgb", extratags=[(700, 1, len(xmp), xmp)])
    page, tab = open_tab("inpainting", "zits", "deep.tif")
    for x in (0.3, 0.7):
        page.paint(tab, [[x, 0.4], [x, 0.6]])
        run(page, tab)
    first, last = tab.state.fills
    hole = np.array(Image.open(first.mask)) | np.array(Image.open(last.mask))
    with tifffile.TiffFile(last.photo) as tiff:
        filled, tags = tiff.asarray(), tiff.pages.first.tags
        assert (filled.dtype, tags.valueof(700), tab.warnings) == (dtype, xmp, [])
    assert np.array_equal((filled != pixels).any(-1), hole)


def test_the_eraser_takes_paint_away():
    Image.new("RGB", (100, 100)).save("photo.png")
    page, tab = open_tab("inpainting", "zits", "photo.png")
    page.paint(tab, [[0.2, 0.5], [0.8, 0.5]])
    page.respond(tab, lambda: page.paint(tab, [[0.5, 0.5]]), tool="Eraser")
    assert tab.state.painted((100, 100))[50, [30, 50, 70]].tolist() == [True, False, True]


@pytest.mark.parametrize("step", [1, -1])
def test_the_right_front_and_head_are_where_the_slices_say(step):
    voxels = np.zeros((16, 16, 16), np.float32)
    voxels[8:, 8:, 8:] = 1
    stored = voxels[::step, ::step, ::step]
    nibabel.Nifti1Image(stored, np.diag([step, step, step, 1])).to_filename("scan.nii")
    page, tab = open_tab("volumes", "segmenter", "scan.nii")
    for view in page.views.values():
        # At the right of each picture is "front" or "right", and at its top "head" or "front".
        quarters = np.array(tab.shown[view, "value"])[150::200, 150::200, 0]
        assert quarters.tolist() == [[0, 255], [0, 0]]


def test_stop_ends_a_job_inside_the_model_and_advice_on_flags_is_left_out():
    Image.new("RGB", (64, 64)).save("photo.png")
    page, tab = open_tab("inpainting", "zits", "photo.png")
    calls = []

    def endless(state, job):
        while len(calls) < 100:
            calls.append(torch.nn.Identity()(0))
            job.is_stopped = len(calls) == 3

    page.run = endless
    page.start(tab)
    assert tab.job.future.exception() and len(calls) == 3
    page.stop(tab)
    tab.error = "a --b.png is slow; raise --timeout"
    assert page.respond(tab, list)[page._message]["value"]["error"] == "Error: a --b.png is slow"
