"""`FTR_train.py`'s command line and run folder."""

from collections.abc import Sequence
from pathlib import Path

from recipes.inpainting.compat import config_keys, launching
from recipes.inpainting.compat.checkpoints import read_step
from toolkit import RunConfig, logger, require
from toolkit.checkpoint import recipe_of
from toolkit.config import Parser

_FLAGS = ("--config_file", "--checkpoints", *launching.LAUNCH_FLAGS)
_LATEST = "InpaintingModel_gen.pth"
# The sub-folder in which a run of the original program is continued.
INSIDE = "steadyloop"


def ftr_flags(argv: Sequence[str], defaults: RunConfig) -> list[str]:
    """Rewrite ZITS's flags as Steadyloop's. Other flags pass through, and take precedence."""
    parser = Parser(add_help=False)
    parser.add_argument("--path", "--checkpoints")
    parser.add_argument("--config_file", "-c", "--config")
    parser.add_argument("--lama", nargs="?", const="true", default="false")
    launching.add_launch_flags(parser)
    arguments, others = parser.parse_known_args(argv)

    folder = Path(arguments.path).expanduser() if arguments.path else None
    # As in the original, the copy in the run folder wins over the file that is named.
    is_original = (
        folder is not None
        and not recipe_of(folder)
        and config_keys.is_zits_config(folder / "config.yml")
    )
    file = (
        folder / "config.yml"
        if folder and is_original
        else Path(arguments.config_file or "").expanduser()
    )
    is_zits_file = config_keys.is_zits_config(file)
    if not is_zits_file and not launching.has_flag(argv, _FLAGS):
        return list(argv)

    launching.check_launch(arguments)
    lama = arguments.lama.lower() in ("true", "yes")
    values = {
        "config": arguments.config_file,
        "path": arguments.path,
        "lama": True if lama else None,
    }
    if launching.has_flag(argv, ["--config_file"]):
        require(file.is_file(), f"the config file {file} does not exist")
    if is_zits_file:
        values["config"] = "lama" if lama else "zits"
        values["job_name"] = None if arguments.path else f"{file.stem}{'-lama' * lama}"
        iteration = 0
        if folder and is_original:
            values["path"] = str(folder / INSIDE)
            logger.info(
                f"{folder} is a run of the original program: using its config.yml, "
                f"and writing to {values['path']}"
            )
            if (folder / _LATEST).is_file():
                values["init"] = str(folder / _LATEST)
                iteration = read_step(folder / _LATEST)
        values |= config_keys.translate(file, defaults, lama, iteration)
        if "init" in values:
            values |= dict.fromkeys(("stages.lama.weights", "stages.lama.discriminator"))
    flags = [*launching.as_flags(values), *others]
    launching.launch_if_asked(arguments, flags)
    return flags
