"""Each page's main job, in a browser. The command line that it shows must give the same."""

import re
import shlex
from pathlib import Path

import av
import nibabel
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from recipes.cli import main
from tests.formats import releases

pytestmark = pytest.mark.slow


def await_message(tab, pattern):
    box = tab.locator("#message textarea")
    expect(box).to_have_value(re.compile(pattern))
    return box.input_value()


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def upload(tab, path):
    zone = tab.locator("#upload")
    if (clear := zone.get_by_label("Clear")).count():
        clear.click()
    zone.locator("input[type=file]").set_input_files(path)


def download(tab, control):
    with tab.expect_download() as started:
        control.click()
    path = Path("downloads", started.value.suggested_filename)
    started.value.save_as(path)
    return path


def run_shown_command(tab):
    program, *words = shlex.split(tab.locator("#command textarea").input_value())
    assert program == "steadyloop"
    main(words)


def paint(tab, across):
    """A vertical stroke, so many pixels to the right of the canvas's centre."""
    canvas = tab.locator("#editor canvas").first
    canvas.scroll_into_view_if_needed()
    tab.wait_for_timeout(2000)  # The canvas gives no sign of having taken a new photo.
    tab.locator("#editor").get_by_label("Brush").first.click()
    box = canvas.bounding_box()
    x, y = box["x"] + box["width"] / 2 + across, box["y"] + box["height"] / 2
    tab.mouse.move(x, y - 30)
    tab.mouse.down()
    tab.mouse.move(x, y + 30, steps=3)
    tab.mouse.up()


def test_inpainting(serving):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Copyright] = 6, "mine"
    Image.fromarray(releases.photo(0, 200, 300)).resize((6000, 4000)).save("phone.jpg", exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open("phone.jpg")))
    Path("<img src=x> it's.png").write_text("not an image")
    Path("secret.txt").write_text("secret")

    with serving("zits") as open_tab:
        tab = open_tab()
        await_message(tab, "painted already")
        tab.wait_for_timeout(2000)
        press(tab, "Fill")
        await_message(tab, "Filled")

        upload(tab, "<img src=x> it's.png")
        assert "/" not in await_message(tab, "Error: .*png is not an image")
        assert tab.locator("img[src=x]").count() == 0
        upload(tab, "phone.jpg")
        await_message(tab, "phone.jpg is 4000×6000")
        tab.wait_for_timeout(2000)
        press(tab, "Fill")
        await_message(tab, "Error: the mask is empty")

        paint(tab, 0)
        tab.get_by_label("number input for Grow the mask").fill("20")
        press(tab, "Fill")
        first = await_message(tab, "Filled")
        paint(tab, 60)
        tab.get_by_label("number input for Grow the mask").fill("0")
        press(tab, "Fill")
        await_message(tab, f"^(?!{first})Filled")
        both = np.array(Image.open(download(tab, tab.get_by_text("Download the mask"))))
        press(tab, "Undo the fill")
        await_message(tab, "undone")
        mask = download(tab, tab.get_by_text("Download the mask"))
        result = Image.open(download(tab, tab.get_by_text("Download the photo")))

        hole, filled = np.array(Image.open(mask)), np.array(result)
        assert hole[3000, 2000] and (both >= hole).all() and both.sum() > hole.sum()
        assert np.array_equal(filled[~hole], upright[~hole])
        assert not np.array_equal(filled[hole], upright[hole])
        assert result.getexif()[ExifTags.Base.Copyright] == "mine"
        mask.rename("mask.png")
        run_shown_command(tab)
        assert np.abs(np.array(Image.open("phone-filled.png"), int) - filled).max() <= 1

        for path in (Path("secret.txt").absolute(), "secret.txt", "/etc/passwd"):
            assert tab.request.get(f"/gradio_api/file={path}").status == 403
        tab.close()
        other = open_tab()
        await_message(other, "painted already")
        assert "phone" not in other.content() + other.request.get("/config").text()


def test_tracking(serving):
    Path("empty.mp4").write_text("not a video")
    with Path("<b>huge.mp4").open("wb") as sparse:
        sparse.truncate(1025 << 20)
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=320, height=240)
        for seed in range(6):
            frame = av.VideoFrame.from_ndarray(releases.photo(seed, 240, 320))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())

    with serving("tracker") as open_tab:
        tab = open_tab()
        await_message(tab, "example.mp4 has")
        press(tab, "Track")
        await_message(tab, "Tracked 1")
        upload(tab, "<b>huge.mp4")
        await_message(tab, "Error: <b>huge.mp4 is over the limit of 1,024 MiB")
        upload(tab, "empty.mp4")
        await_message(tab, "Error: .*empty.mp4")
        upload(tab, "clip.mp4")
        await_message(tab, "clip.mp4 has 6 frames")
        press(tab, "Track")
        await_message(tab, "Error: there is no box")

        tab.get_by_label("number input for Start at frame").fill("3")
        image = tab.locator("#frame img")
        for corner, reply in zip((0.3, 0.45, 0.7, 0.55), ("opposite", "Marked") * 2, strict=True):
            tab.wait_for_timeout(500)
            size = image.bounding_box()
            image.click(position={"x": corner * size["width"], "y": corner * size["height"]})
            await_message(tab, reply)
        press(tab, "Track")
        await_message(tab, "Tracked 2 targets through frames 3 to 6")
        tab.wait_for_function("document.querySelector('video')?.videoWidth == 320")
        boxes = download(tab, tab.locator("#results a[download='mot.txt']"))
        run_shown_command(tab)

    rows = np.loadtxt(boxes, delimiter=",")
    assert rows[:, :2].tolist() == [[frame, target] for frame in (3, 4, 5, 6) for target in (1, 2)]
    np.testing.assert_allclose(rows, np.loadtxt("tracked/mot.txt", delimiter=","), atol=0.1)


def test_segmentation(serving):
    voxels = np.load(releases.HERE / "0.1.0/segmenter/input.npz")["voxels"]
    nibabel.Nifti1Image(voxels, np.diag([-1.0, 1, 2, 1])).to_filename("scan.nii.gz")
    Path("cut.nii.gz").write_bytes(Path("scan.nii.gz").read_bytes()[:200])

    with serving("segmenter") as open_tab:
        tab = open_tab()
        await_message(tab, "phantom.nii.gz has")
        press(tab, "Segment")
        await_message(tab, "Segmented phantom")
        upload(tab, "cut.nii.gz")
        await_message(tab, "Error: cut.nii.gz")
        upload(tab, "scan.nii.gz")
        await_message(tab, "scan.nii.gz has")
        press(tab, "Segment")
        await_message(tab, "Segmented scan")
        labels = nibabel.load(download(tab, tab.get_by_text("Download the label map"))).get_fdata()
        assert labels.any()
        expect(tab.locator("#volumes")).to_contain_text(f"{(labels == 1).sum() * 2 / 1000:,.2f}")

        axial = tab.locator(".image-frame img").nth(2)
        before = axial.get_attribute("src")
        tab.get_by_label("range slider for Axial slice").press("End")
        expect(axial).not_to_have_attribute("src", before)
        run_shown_command(tab)
    assert np.array_equal(labels, nibabel.load("labels.nii.gz").get_fdata())


def test_policy(serving, capsys):
    with serving("policy") as open_tab:
        tab = open_tab()
        await_message(tab, "Seed 0: a return of")
        tab.get_by_label("Seed").fill("-1")
        press(tab, "Play")
        await_message(tab, "Error: seed must be at least 0")
        tab.get_by_label("Seed").fill("7")
        press(tab, "Play")
        outcome = await_message(tab, "Seed 7").split("return of ")[1].rstrip(".")
        gif = tab.request.get(tab.locator("#episode img").get_attribute("src")).body()
        run_shown_command(tab)
    assert f"reward {outcome}" in capsys.readouterr().out
    assert gif == Path("episode.gif").read_bytes()
