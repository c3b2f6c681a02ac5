"""Time the demo, score it beside the same networks untrained, and redraw docs/demo.jpg.

python benchmarks/inpainting_demo.py FOLDER [FLAGS]

The run is FOLDER/runs/ftr/demo. Give a new folder for a true time; FLAGS go to the recipe.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tabulate import tabulate

from recipes.inpainting import Inpainter
from recipes.inpainting.data.samples import ValidationSamples
from recipes.inpainting.data.splits import Data
from recipes.inpainting.evaluation import comparison_sheet
from recipes.inpainting.loading import load_model
from toolkit.checkpoint import read_results
from toolkit.data import contact_sheet, evaluation_sample

ROOT = Path(__file__).resolve().parents[1]
UNTRAINED = [f"--{stage}steps=0" for stage in ("", "stages.lama.", "stages.tsr.", "stages.ssu.")]
# Each stroke is its two ends, as (x, y).
GUIDES = (
    [[(38, 0), (43, 63)]],
    [[(29, 24), (49, 24)], [(12, 42), (31, 42)]],
)


def launch(folder: Path, *flags: str, quiet: bool = False) -> None:
    recipe = [sys.executable, "-m", "accelerate.commands.launch", str(ROOT / "recipes/ftr.py")]
    command = [*recipe, "--cache_dir", "cache", *flags]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL if quiet else None)


def draw(run: Path, out: Path) -> None:
    """The first two test tiles with a hole of over a quarter, so none is picked for its looks."""
    model, _ = load_model(run, {}, None)
    data = Data(model.config)
    transform = ValidationSamples(model.config.val_size, data.validation_holes)
    samples = (evaluation_sample(data.test, transform, index) for index in range(len(data.test)))
    shown = [(pair["image"], pair["mask"]) for pair in samples if pair["mask"].mean() > 0.25][:2]
    sheet = np.vstack([comparison_sheet(model, shown), two_ways(Inpainter(run), shown[0][0])])
    Image.fromarray(sheet).save(out, quality=92, subsampling=0)


def two_ways(inpainter: Inpainter, tile: np.ndarray) -> np.ndarray:
    """Fill one wide hole under each of two guides."""
    hole = np.pad(np.ones((44, 44), bool), 10)
    holed = np.where(hole[..., None], np.uint8([255, 140, 60]), tile)
    cells = [holed]
    for lines in GUIDES:
        guide = cv2.polylines(np.zeros(hole.shape, np.uint8), np.array(lines), False, 255)
        cells.append(np.where((hole & (guide > 0))[..., None], np.uint8(255), holed))
        cells.append(np.asarray(inpainter(tile, hole, guide=guide)))
    zoomed = [cell.repeat(2, 0).repeat(2, 1) for cell in cells]
    return contact_sheet([zoomed], ["hole", "your strokes", "ours", "other strokes", "ours"])


def print_scores(run: Path, untrained: Path, control: Path) -> None:
    zits, lama, longer_lama, tsr, zits_untrained, tsr_untrained = (
        read_results(folder)[-1]
        for folder in (
            run,
            run / "stages/lama",
            control,
            run / "stages/tsr",
            untrained,
            untrained / "stages/tsr",
        )
    )
    rows = [
        [name, *(result[prefix + key] for key in ("psnr", "ssim", "hole_l1")), structure.get("f1")]
        for name, result, prefix, structure in [
            ("Untrained", zits_untrained, "", tsr_untrained),
            ("Telea's method", zits, "telea_", {}),
            ("The smooth fill", zits, "fill_", {}),
            ("The LaMa stage", lama, "", {}),
            ("LaMa, for as many steps as ZITS has in all", longer_lama, "", {}),
            ("ZITS", zits, "", tsr),
        ]
    ]
    headers = ["", "PSNR", "SSIM", "Hole L1", "TSR's F1"]
    for maps in ("known", "true"):
        rows.append([f"ZITS on the {maps} structure", zits[f"{maps}_structure_psnr"], *[None] * 3])
    print(tabulate(rows, headers, "github", floatfmt=["", ".2f", ".3f", ".3f", ".2f"]))


def main(folder: Path, *flags: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    launch(folder, *flags)
    wall, usage = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    launch(folder, *flags, "--path", "untrained", *UNTRAINED, quiet=True)
    run = folder / "runs/ftr/demo"
    config = load_model(run, {}, None)[0].config
    steps = f"--steps={config.stages.lama.steps + config.steps}"
    launch(folder, *flags, "--path", "lama", "--lama", steps, quiet=True)
    draw(run, ROOT / "docs/demo.jpg")
    print(f"\nThe demo took {wall:.0f} s, and {usage.ru_utime + usage.ru_stime:.0f} s of CPU time.")
    print_scores(run, folder / "untrained", folder / "lama")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
