"""Steering a ZITS model with strokes, and showing its edges and lines."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from recipes import ftr
from recipes.cli import main
from recipes.inpainting import Inpainter
from recipes.inpainting.loading import load_model
from tests.harness import results
from tests.inpainting.tiny import box_hole, photo_folder, picture, tiny_config
from tests.serve.test_state import open_tab, run
from toolkit import UserError


def stroke(height, width, column):
    strokes = np.zeros((height, width), bool)
    strokes[:, column : column + 3] = True
    return strokes


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    """A ZITS whose last stage alone has trained. Its TSR is so large that SSU is never needed."""
    folder = tmp_path_factory.mktemp("listener")
    settings = {f"stages.{name}.steps": 0 for name in ("lama", "tsr", "ssu")}
    settings |= {"transformer.size": 96, "generator.blend": False, "schedule.lr": 1e-2}
    settings |= {"losses.adversarial": 0, "losses.feature_matching": 0, "size": 32, "val_size": 32}
    settings |= {"steps": 60, "mix_start": 60, "batch_size": 4, "save_every": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        photos = photo_folder("photos", 4)
        ftr.train(tiny_config(path="run", data=photos, cache_dir="cache", **settings))
    return folder / "run"


def test_a_trained_generator_depends_on_its_structure_input(listener):
    model, _ = load_model(listener)
    rgbs, holes = picture(0, 32, 32)[None], box_hole(32, 32)[None]
    blank, lined = torch.zeros(2, 1, 2, 32, 32)
    lined[..., ::4] = 1
    first, second = (model.fill(rgbs, holes, maps)[0].astype(int) for maps in (blank, lined))
    assert np.abs(first - second)[holes].mean() > 1
    (test,) = results(listener)
    assert len({test[f"{maps}psnr"] for maps in ("", "true_structure_", "known_structure_")}) == 3


@pytest.mark.parametrize(
    ("size", "refine"), [((60, 80), False), ((300, 400), False), ((96, 96), True)]
)
def test_strokes_steer_the_hole_alone_and_its_content_stays_unread(listener, size, refine):
    inpainter, rgb, hole = Inpainter(listener), picture(1, *size), box_hole(*size)
    options = {"guide": stroke(*size, size[1] // 2), "refine": refine}
    guided = np.asarray(inpainter(rgb, hole, **options))
    assert np.array_equal(guided[~hole], rgb[~hole])
    assert not np.array_equal(guided, inpainter(rgb, hole, refine=refine))
    assert np.array_equal(guided, inpainter(rgb * ~hole[..., None], hole, **options))


def test_a_strokes_edges_and_lines_are_kept_inside_the_hole_alone(zits_run):
    inpainter, grey = Inpainter(zits_run), np.full((32, 32, 3), 128, np.uint8)
    hole = np.pad(np.ones((16, 24), bool), ((8, 8), (4, 4)))
    maps = np.asarray(inpainter.structure(grey, hole, guide=stroke(32, 32, 14)))
    edges, lines = maps[8:24, 12:19, 0] > 127, maps[8:24, 12:19, 1] > 127
    assert (edges.sum(1) == 2).all()
    assert lines.any(1).all()
    assert not maps[~hole].any()


def test_the_command_writes_each_photos_structure(listener):
    photo_folder("photos", 2)
    Image.fromarray(box_hole()).save("mask.png")
    Image.fromarray(stroke(60, 80, 40)).save("strokes.png")
    flags = ["--guide", "strokes.png", "--structure_out", "maps"]
    main(["inpaint", str(listener), "photos", "mask.png", "-o", "filled", *flags])
    inpainter, inputs = Inpainter(listener), ("photos/001.png", "mask.png")
    assert np.array_equal(Image.open("filled/001.png"), inpainter(*inputs, guide="strokes.png"))
    drawn = inpainter.structure(*inputs, guide="strokes.png")
    assert np.array_equal(Image.open("maps/001.png"), drawn)
    assert drawn != inpainter.structure(*inputs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--guide mask.png", "this is a LaMa model"),
        ("--structure_out maps.png", "this is a LaMa model"),
        ("--structure_out filled.png", "would serve two purposes"),
        ("--structure_out photo.png --overwrite", "would serve two purposes"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(inpaint, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        inpaint("photo.png", "mask.png", "filled.png", *flags.split())
    assert message in capsys.readouterr().err
    assert {path.name for path in Path().glob("*.png")} == {"photo.png", "mask.png"}


@pytest.mark.parametrize(
    ("guide", "message"),
    [(stroke(30, 40, 5), "the guide is 40×30, but"), (~stroke(60, 80, 40), "mostly white")],
)
def test_an_unfit_guide_is_refused(zits_run, guide, message):
    with pytest.raises(UserError, match=message):
        Inpainter(zits_run)(picture(0), box_hole(), guide=guide)


def test_the_pages_guide_steers_the_fill_as_its_command_does(listener):
    Image.fromarray(picture(0, 96, 96)).save("photo.png")
    page, tab = open_tab("inpainting", "zits", "photo.png", listener)
    page.respond(tab, lambda: page.paint(tab, [[0.3, 0.5], [0.7, 0.5]]), brush=200)
    run(page, tab)
    unguided = np.array(Image.open(tab.state.fills[-1].photo))
    page.undo(tab, "fills")
    page.respond(tab, lambda: page.paint(tab, [[0.5, 0.1], [0.5, 0.9]]), tool="Guide")
    run(page, tab)
    ((verb, *words),) = page.commands(tab.state)
    main([verb, page.model, *map(str, words)])
    guided = np.array(Image.open(tab.state.fills[-1].photo))
    assert np.array_equal(guided, np.array(Image.open("photo-filled.png")))
    assert not np.array_equal(guided, unguided)
