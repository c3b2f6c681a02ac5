"""`TSR_train.py`'s command line and run folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recipes.inpainting.compat import launching
from recipes.inpainting.compat.checkpoints import read_step
from recipes.inpainting.compat.ftr_train import INSIDE
from toolkit import logger, newest_checkpoint, require
from toolkit.config import Parser

_RENAMED = {
    "data_path": "data",
    "validation_path": "val_data",
    "train_line_path": "structure.wireframes",
    "valid_mask_path": "val_masks",
    "lr": "schedule.lr",
    "print_freq": "log_every",
    "image_size": "transformer.size",
    "n_layer": "transformer.layers",
    "n_embd": "transformer.width",
    "n_head": "transformer.heads",
}
_NO_EFFECT = {
    "val_line_path": "validation finds lines in the known pixels alone",
    "local_rank": "the launcher sets it",
    "AMP": "mixed precision is chosen from the device",
}
_VALUED = (*_RENAMED, "name", "ckpt_path", "resume_ckpt", "val_line_path", "local_rank")
_OTHERS = ("train_epoch", "mask_path", "mask_rates", "MaP", "AMP")
_FIRST_PHASE_EPOCHS = 12


def tsr_flags(argv: Sequence[str]) -> list[str]:
    """Rewrite ZITS's flags as Steadyloop's. Other flags pass through, and take precedence."""
    known = [f"--{name}" for name in (*_VALUED, *_OTHERS) if name != "local_rank"]
    if not launching.has_flag(argv, [*known, *launching.LAUNCH_FLAGS]):
        return list(argv)
    parser = Parser(add_help=False)
    for name in _VALUED:
        parser.add_argument(f"--{name}")
    parser.add_argument("--train_epoch", type=int)
    for name in ("mask_path", "mask_rates"):
        parser.add_argument(f"--{name}", nargs="+")
    for name in ("MaP", "AMP"):
        parser.add_argument(f"--{name}", action="store_true")
    launching.add_launch_flags(parser)
    arguments, others = parser.parse_known_args(argv)
    launching.check_launch(arguments)
    for name, reason in _NO_EFFECT.items():
        if vars(arguments)[name]:
            logger.warning(f"--{name} has no effect: {reason}")

    values: dict[str, Any] = {"config": "zits", "seed": 42}
    values |= {new: vars(arguments)[old] for old, new in _RENAMED.items()}
    values["epochs"] = arguments.train_epoch or (15 if arguments.MaP else _FIRST_PHASE_EPOCHS)
    values["mask_predict_from"] = 0 if arguments.MaP else 1
    if arguments.mask_path:
        values["masks.files"] = _items(arguments.mask_path)
    if arguments.mask_rates or len(values.get("masks.files", ())) == 2:
        values["masks.shares"] = launching.mask_shares(
            _items(arguments.mask_rates or ["0.4,0.8,1"]), "--mask_rates"
        )
    flags = [*launching.as_flags(values | _run_location(arguments)), *others]
    launching.launch_if_asked(arguments, flags)
    return flags


def _items(words: list[str]) -> list[str]:
    """A list typed as separate words, or as in Python."""
    if len(words) == 1 and not Path(words[0]).exists():
        words = words[0].strip("[]").split(",")
    return [word.strip(" '\",") for word in words]


def _run_location(arguments: Any) -> dict[str, Any]:
    """The run folder, and the weights to carry on from. `--MaP` is a second run."""
    folder = Path(arguments.ckpt_path or "ckpt", arguments.name or "tsr").expanduser()
    latest = folder / "latest.pth"
    named = (
        (Path(arguments.resume_ckpt), folder / arguments.resume_ckpt)
        if arguments.resume_ckpt
        else (latest,)
    )
    start = next((path for path in named if path.is_file()), None)
    require(
        start or arguments.resume_ckpt in (None, latest.name),
        f"--resume_ckpt {arguments.resume_ckpt} does not exist",
    )
    first = folder / INSIDE if latest.is_file() else folder
    path = first.with_name(f"{first.name}-MaP") if arguments.MaP else first
    if arguments.MaP and (first_phase := newest_checkpoint(first)):
        start = first_phase
    if start is None:
        return {"path": str(path)}
    logger.info(f"carrying on from {start}, in {path}")
    return {"path": str(path), "init": str(start), "init_step": read_step(start)}
