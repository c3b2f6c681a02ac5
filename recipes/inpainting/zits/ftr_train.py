"""`FTR_train.py`'s command line and run folder."""

from collections.abc import Sequence
from pathlib import Path

from recipes.inpainting.pretrained import open_role
from recipes.inpainting.zits import config_keys, launching
from toolkit import logger, require
from toolkit.checkpoint import recipe_of
from toolkit.config import Parser

_FLAGS = ("--config_file", "--checkpoints", *launching.LAUNCH_FLAGS)
_LATEST = "InpaintingModel_gen.pth"
INSIDE = "steadyloop"


def ftr_flags(argv: Sequence[str]) -> list[str]:
    """This project's flags for a command line. Its own flags pass through, and come last."""
    parser = Parser(add_help=False)
    parser.add_argument("--path", "--checkpoints")
    parser.add_argument("--config_file", "-c", "--config")
    parser.add_argument("--lama", nargs="?", const="true", default="false")
    launching.add_launch_flags(parser)
    given, others = parser.parse_known_args(argv)

    folder = Path(given.path).expanduser() if given.path else None
    # As in the original, the copy in the run folder wins over the file that is named.
    is_original = (
        folder is not None
        and not recipe_of(folder)
        and config_keys.is_zits_config(folder / "config.yml")
    )
    file = (
        folder / "config.yml"
        if folder and is_original
        else Path(given.config_file or "").expanduser()
    )
    is_zits_file = config_keys.is_zits_config(file)
    if not is_zits_file and not launching.has_flag(argv, _FLAGS):
        return list(argv)

    launching.check_launch(given)
    lama = given.lama.lower() in ("true", "yes")
    values = {"config": given.config_file, "path": given.path, "lama": True if lama else None}
    if launching.has_flag(argv, ["--config_file"]):
        require(file.is_file(), f"the config file {file} does not exist")
    if is_zits_file:
        values["config"] = "lama" if lama else "zits"
        values["job_name"] = None if given.path else f"{file.stem}{'-lama' * lama}"
        iteration = 0
        if folder and is_original:
            values["path"] = str(folder / INSIDE)
            logger.info(
                f"{folder} is a run of the original program: using its config.yml, "
                f"and writing to {values['path']}"
            )
            if (folder / _LATEST).is_file():
                values["init"] = str(folder / _LATEST)
                iteration = open_role(folder / _LATEST, "generator").step
        values |= config_keys.translate(file, lama, iteration)
        if "init" in values:
            values |= dict.fromkeys(("stages.lama.weights", "stages.lama.discriminator"))
    flags = [*launching.as_flags(values), *others]
    launching.launch_if_asked(given, flags)
    return flags
