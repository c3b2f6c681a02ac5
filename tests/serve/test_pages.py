"""Each page in a browser, on and off the shortest path. Its command must give the same result."""

import re
import shlex
from contextlib import chdir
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


def await_message(tab, pattern, kind="status"):
    line = tab.locator(f"#message .{kind}")
    expect(line).to_have_text(re.compile(pattern))
    return line.text_content()


def button(tab, name):
    return tab.get_by_role("button", name=name, exact=True)


def command(tab):
    return tab.locator("#command textarea")


def upload(tab, name):
    tab.locator("#upload input[type=file]").set_input_files(Path("downloads", name))


def download(tab, control):
    with tab.expect_download() as started:
        control.click()
    path = Path("downloads", started.value.suggested_filename)
    started.value.save_as(path)
    return path


def run_shown_command(tab):
    """Save the files that it offers, and paste it beside the other downloads, twice."""
    offered = [download(tab, link) for link in tab.locator("#inputs a[download]").all()]
    with chdir("downloads"):
        for line in command(tab).input_value().split(" &&\n") * 2:
            program, *words = shlex.split(line)
            assert program == "steadyloop"
            main(words)
    return offered


def stroke(tab, *points):
    """Press, move and release on the canvas, at shares of its width and height."""
    canvas = tab.locator("canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    for number, (x, y) in enumerate(points):
        tab.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
        if number == 0:
            tab.mouse.down()
    tab.mouse.up()


def await_mark(tab, x, y, is_marked=True):
    """Wait until the canvas is pink at this point, or is not."""
    script = """([x, y, wanted]) => {
        const canvas = document.querySelector("canvas"), pen = canvas.getContext("2d");
        const [red, green] = pen.getImageData(x * canvas.width, y * canvas.height, 1, 1).data;
        return red - green > 70 == wanted;
    }"""
    tab.wait_for_function(script, arg=[x, y, is_marked], polling=100)


def write_video(name, count, width, height, **options):
    with av.open(f"downloads/{name}", "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"preset": "ultrafast"})
        stream.width, stream.height = width, height
        for seed in range(count):
            image = Image.fromarray(releases.photo(seed, 90, 160)).resize((width, height))
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


@pytest.fixture(autouse=True)
def downloads():
    Path("downloads").mkdir()


def test_inpainting(open_page, gate):
    exif, name = Image.Exif(), "-it's $5 & more.jpg"
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Copyright] = 6, "mine"
    grey = Image.fromarray(releases.photo(0, 200, 300)).convert("L").convert("RGB")
    grey.resize((1500, 1000)).save(f"downloads/{name}", exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open(f"downloads/{name}")))
    Path("downloads/<img src=x>.png").write_text("not an image")
    Path("secret.txt").write_text("secret")

    tab = open_page("inpainting")
    await_message(tab, "painted already")
    button(tab, "Fill").click()
    await_message(tab, "Filled")
    expect(tab.locator("#inputs a[download='bricks.png']")).to_be_visible()

    upload(tab, "<img src=x>.png")
    assert "/" not in await_message(tab, "Error: .*png is not an image", "error")
    assert tab.locator("img[src=x]").count() == 0
    expect(button(tab, "Download the photo")).to_be_disabled()
    upload(tab, name)
    await_message(tab, "is 1000×1500")
    button(tab, "Fill").click()
    await_message(tab, "the mask is empty", "error")

    stroke(tab, (0.3, 0.4), (0.3, 0.6))
    await_mark(tab, 0.3, 0.5)
    await_message(tab, "^$", "error")
    await_mark(tab, 0.36, 0.5, False)
    tab.get_by_label("number input for Grow the mask").fill("50")
    await_mark(tab, 0.36, 0.5)
    gate.clear()
    button(tab, "Fill").click()
    await_message(tab, "Running")
    stroke(tab, (0.7, 0.4), (0.7, 0.6))
    await_mark(tab, 0.7, 0.5)
    gate.set()
    await_message(tab, "Filled")
    button(tab, "Fill").click()  # The stroke that was made during the first fill is still there.
    expect(command(tab)).to_have_value(re.compile("&&"))
    await_mark(tab, 0.7, 0.5, False)

    expect(tab.locator("#inputs a[download]")).to_have_count(2)
    result = download(tab, button(tab, "Download the photo"))
    filled = np.array(Image.open(result))
    assert Image.open(result).getexif()[ExifTags.Base.Copyright] == "mine"
    first, second = (np.array(Image.open(mask)) for mask in run_shown_command(tab))
    assert first[750, [300, 360, 700]].tolist() == [True, True, False] and second[750, 700]
    assert np.array_equal(filled[~(first | second)], upright[~(first | second)])
    assert not np.array_equal(filled[second], upright[second])
    assert np.array_equal(np.array(Image.open(result)), filled)

    button(tab, "Undo the fill").click()
    await_mark(tab, 0.7, 0.5)
    expect(command(tab)).not_to_have_value(re.compile("&&"))
    undone = np.array(Image.open(download(tab, button(tab, "Download the photo"))))
    assert np.array_equal(undone[~first], upright[~first])
    button(tab, "Undo the stroke").click()
    await_mark(tab, 0.7, 0.5, False)

    for path in (Path("secret.txt").absolute(), "secret.txt"):
        assert tab.request.get(f"/gradio_api/file={path}").status == 403
    tab.reload()
    await_message(tab, "painted already")
    assert "more.jpg" not in tab.content() + tab.request.get("/config").text()


def test_tracking(open_page, gate):
    Path("downloads/text.mp4").write_text("not a video")
    with Path("downloads/<b>${huge}.mp4").open("wb") as sparse:
        sparse.truncate(1025 << 20)
    write_video("4k.mp4", 2, 3840, 2160)
    write_video("cut.mp4", 12, 320, 180, movflags="faststart")
    cut = Path("downloads/cut.mp4")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 2 // 3])

    tab = open_page("tracking")
    boxes, video = tab.get_by_label("Boxes as X,Y,W,H"), tab.locator("video")
    await_message(tab, "example.mp4 has")
    gate.clear()
    button(tab, "Track").click()
    button(tab, "Stop").click()
    await_message(tab, "Stopped")
    button(tab, "Track").click()
    await_message(tab, "Running")
    upload(tab, "4k.mp4")
    await_message(tab, "4k.mp4 has 2 frames")
    gate.set()

    tab.wait_for_function("document.querySelector('canvas').height == 576")
    for corner in (0.9, 0.9, 0.1, 0.3, 0.8, 0.5):
        stroke(tab, (corner, corner))
    expect(boxes).to_have_value(re.compile(r"^\S+\n\S+$"))
    marked = np.loadtxt(boxes.input_value().split(), delimiter=",") / ([3840, 2160] * 2)
    np.testing.assert_allclose(marked, [[0.1, 0.1, 0.2, 0.2], [0.5, 0.5, 0.3, 0.3]], atol=0.005)
    expect(video).to_have_count(0)

    upload(tab, "cut.mp4")
    await_message(tab, "^Warning: cut.mp4 ends early", "warning")
    boxes.fill("1,2,3")
    assert "--" not in await_message(tab, "four numbers", "error")
    expect(command(tab)).to_have_value("")
    boxes.fill("186 56 59 49")
    await_message(tab, "^$", "error")
    stroke(tab, (0.1, 0.1), (0.4, 0.5))
    tab.get_by_label("number input for Start at frame").fill("3")
    gate.clear()
    button(tab, "Track").click()
    await_message(tab, "Running")
    typed = boxes.input_value() + "\n5,5,20,20"
    boxes.press("Control+End")
    boxes.press_sequentially("\n5,5,20,20", delay=50)
    expect(command(tab)).to_have_value(re.compile("--box=5,5,20,20 "))
    gate.set()
    await_message(tab, "Tracked 2 targets through frames 3 to .* not in this result")
    expect(boxes).to_have_value(typed)
    tab.wait_for_function("document.querySelector('video')?.videoWidth == 320")
    rows = np.loadtxt(download(tab, tab.locator("#results a[download='mot.txt']")), delimiter=",")
    run_shown_command(tab)
    assert rows[0, :6].tolist() == [3, 1, 187, 57, 59, 49] and rows[1:3, 1].tolist() == [2, 1]
    assert np.array_equal(rows, np.loadtxt("downloads/tracked/mot.txt", delimiter=","))

    upload(tab, "text.mp4")
    await_message(tab, "text.mp4", "error")
    await_message(tab, "^$", "warning")
    expect(video).to_have_count(0)
    button(tab, "Track").click()
    await_message(tab, "no video is open", "error")
    upload(tab, "<b>${huge}.mp4")
    await_message(tab, r"Error: <b>\$\{huge\}.mp4 is over the limit of 1,024 MiB", "error")


def test_segmentation(open_page, gate):
    voxels = np.load(releases.HERE / "0.1.0/segmenter/input.npz")["voxels"]
    scan = Path("downloads/scan.nii.gz")
    nibabel.Nifti1Image(voxels, np.diag([-1.0, 1, 2, 1])).to_filename(scan)
    scan.with_name("cut.nii.gz").write_bytes(scan.read_bytes()[:200])

    tab = open_page("volumes")
    await_message(tab, "phantom.nii.gz has")
    gate.clear()
    button(tab, "Segment").click()
    await_message(tab, "Running")
    upload(tab, "scan.nii.gz")
    await_message(tab, "scan.nii.gz has")
    gate.set()
    button(tab, "Segment").click()
    await_message(tab, "Segmented scan")
    path = download(tab, button(tab, "Download the label map"))
    labels, table = nibabel.load(path).get_fdata(), tab.locator("#volumes")
    assert labels.any()
    expect(table).to_contain_text(volume := f"{(labels == 1).sum() * 2 / 1000:,.2f}")
    run_shown_command(tab)
    assert np.array_equal(labels, nibabel.load(path).get_fdata())

    axial, number = tab.locator(".image-frame img").nth(2), tab.get_by_label("input for Axial")
    pictures = [axial.get_attribute("src")]
    for typed in (0, voxels.shape[2] - 1):
        number.fill(str(typed))
        expect(axial).not_to_have_attribute("src", pictures[-1])
        pictures.append(axial.get_attribute("src"))
    tab.get_by_label("Reset to default value").nth(2).click()
    expect(axial).to_have_attribute("src", pictures[1])
    number.fill("999")
    expect(axial).to_have_attribute("src", pictures[2])
    expect(number).to_have_value(str(voxels.shape[2] - 1))

    upload(tab, "cut.nii.gz")
    await_message(tab, "Error: cut.nii.gz", "error")
    expect(table).not_to_contain_text(volume)
    expect(command(tab)).to_have_value("")


def test_policy_on_a_phone(open_page, capsys):
    tab = open_page("rl")
    tab.set_viewport_size({"width": 360, "height": 640})
    await_message(tab, "Seed 0: a return of")
    tab.get_by_label("Seed").fill("-1")
    await_message(tab, "the seed must be", "error")
    expect(tab.locator("#message .error")).to_be_in_viewport(ratio=1)
    expect(tab.locator("#episode img")).to_have_count(0)
    tab.get_by_label("Seed").fill("7")
    button(tab, "Play").click()
    outcome = await_message(tab, "Seed 7").split("return of ")[1].rstrip(".")
    gif = tab.request.get(tab.locator("#episode img").get_attribute("src")).body()
    capsys.readouterr()
    run_shown_command(tab)
    assert f"reward {outcome}" in capsys.readouterr().out
    assert gif == Path("downloads/episode.gif").read_bytes()

    tab.stop_server()
    await_message(tab, "the server has stopped", "lost")
