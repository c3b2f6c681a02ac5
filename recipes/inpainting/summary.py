"""A run's first and last lines: what it can learn, how well it did, and what to try next."""

import shlex
from pathlib import Path

import numpy as np
from PIL import Image
from tabulate import tabulate

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.evaluation import Evaluator
from toolkit import Run, files, logger
from toolkit.checkpoint import is_stage, read_results

_CAN_LEARN = {
    "demo": "one photo of a brick wall, at 64×64",
    "tiny": "one kind of picture, such as aligned faces or a texture, at 64×64",
    "sharp": "one kind of picture at 64×64, with firmer details than tiny's",
    "small": "only to fill smoothly, without texture",
}
_FOR_ANY_PHOTO = "Photos in general want -c finetune --init big-lama, or -c zits, on a GPU."


def log_outlook(config: FtrConfig) -> None:
    """Before a small preset trains, say what it can learn, and what other work needs."""
    if config.preset in _CAN_LEARN and config.mode == "train" and not is_stage(config.folder):
        ability = _CAN_LEARN[config.preset]
        logger.info(f"The preset {config.preset} can learn {ability}.\n{_FOR_ANY_PHOTO}")


def log_summary(run: Run[FtrConfig], evaluator: Evaluator) -> None:
    """After a whole run, say how well its model does, where its examples are and how to use it."""
    config, sheets = run.config, sorted(run.folder.glob("samples/test-*.png"))
    if is_stage(run.folder) or not sheets or not run.accelerator.is_main_process:
        return
    lines = {"Before and after:": str(evaluator.last_sheet or sheets[-1])}
    if config.mode == "train" and (test := _final_test(run.folder)):
        logger.info(f"\n{describe_scores(run.folder)}")
        folder, factory = shlex.quote(str(run.folder)), config.generator.factory
        is_brick = not config.data and config.built_in == "brick"
        inputs = _write_example(run.folder, evaluator) if is_brick else "photo.jpg mask.png"
        if test["psnr"] <= test.get("fill_psnr", 0):
            logger.info(
                "\nThis model does not beat the smooth fill, which needs no training.\n"
                f"Train for longer, or on pictures that are more alike.\n{_FOR_ANY_PHOTO}"
            )
        else:
            if is_brick:
                logger.info("\nThis model knows its brick wall, and no other kind of picture.")
            command = f"steadyloop inpaint {folder} {inputs} -o filled.png"
            lines["Fill a hole:"] = command + f" --generator.factory {factory}" * bool(factory)
        lines["See the curves:"] = f"tensorboard --logdir {folder}"
    if not config.data and not config.val_data:
        lines["Teach it your kind:"] = "accelerate launch recipes/ftr.py --data photos/"
        lines["Fill any photo:"] = "steadyloop inpaint big-lama photo.jpg mask.png -o result.png"
    logger.info("\n" + tabulate(lines.items(), tablefmt="plain"))


def describe_scores(folder: Path) -> str:
    """Describe the final test in `folder`, beside the baselines and the earlier stages."""
    last, lama, tsr = (_final_test(folder / part) for part in (".", "stages/lama", "stages/tsr"))
    if not last:
        return ""
    rows = {"Telea's method": last["telea_psnr"], "smooth fill": last.get("fill_psnr")}
    rows |= {"LaMa stage": lama.get("psnr"), "ZITS" if lama or tsr else "this model": last["psnr"]}
    count = last["num_tasks_evaled"]
    lines = [f"PSNR on {last['data']} ({count} image{'s' * (count != 1)}):"]
    lines += [f"  {name:<16}{psnr:.2f} dB" for name, psnr in rows.items() if psnr is not None]
    if "true_structure_psnr" in last:
        true, known = last["true_structure_psnr"], last["known_structure_psnr"]
        lines.append(f"With the holes' true edges and lines {true:.2f} dB; with none {known:.2f}")
    if tsr:
        scores = f"{tsr['f1']:.2f} (edges {tsr['edge_f1']:.2f}, lines {tsr['line_f1']:.2f})"
        lines.append(f"TSR's F1 inside the holes: {scores}")
    return "\n".join(lines)


def _final_test(folder: Path) -> dict:
    return next((row for row in reversed(read_results(folder)) if row["after_training"]), {})


def _write_example(folder: Path, evaluator: Evaluator) -> str:
    """Save a test image and its mask to try the model on, and return them as arguments."""
    true, hole = evaluator.test_sample(0)
    images = {
        folder / "samples/example.png": np.where(hole[..., None], 255, true),
        folder / "samples/example_mask.png": hole,
    }
    for path, pixels in images.items():
        with files.atomic(path, durable=False) as partial:
            Image.fromarray(pixels).save(partial, "PNG")
    return shlex.join(map(str, images))
