"""`--log_with`: Accelerate's experiment trackers, each carrying on its own run after a resume."""

import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import tracking

from toolkit import files
from toolkit.config import settings
from toolkit.config.loading import LAUNCH_KEYS
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.errors import UserError, require

IDS = "trackers.json"
# These trackers assign a run's id themselves. The others accept one that we make up.
_GIVEN_IDS: dict[str, Callable[[Any], str]] = {
    "aim": lambda run: run.hash,
    "clearml": lambda task: task.id,
    "mlflow": lambda run: run.info.run_id,
}


def _options(name: str, run_id: str | None, title: str, folder: Path) -> dict[str, Any]:
    carried_on = {"continue_last_task": 0} if run_id else {}  # 0 keeps our step numbers.
    options: dict[str, dict[str, Any]] = {
        "aim": {"run_hash": run_id},
        "clearml": {"task_name": title, "reuse_last_task_id": run_id or False, **carried_on},
        "comet_ml": {"experiment_key": run_id, "mode": "get_or_create"},
        "dvclive": {"dir": str(folder / "dvclive"), "resume": True},
        "mlflow": {"run_id": run_id, "run_name": title},
        "swanlab": {"id": (run_id or "")[:21], "resume": "allow", "experiment_name": title},
        "trackio": {"name": f"{title}-{(run_id or '')[:8]}", "resume": "allow"},
        "wandb": {"id": run_id, "resume": "allow", "name": title, "dir": str(folder)},
    }
    return options.get(name, {})


def check_trackers(names: list[str]) -> list[str]:
    """Return the trackers to start. TensorBoard is always on."""
    wanted = [name for name in dict.fromkeys(map(str.lower, names)) if name != "tensorboard"]
    known = tracking.LOGGER_TYPE_TO_CLASS
    for name in wanted:
        require(name in known, f"log_with knows no {name}; choose from {', '.join(sorted(known))}")
        is_installed = getattr(tracking, f"is_{name}_available", lambda: True)()
        require(is_installed, f"--log_with {name} needs its package: pip install {name}")
    return wanted


def _with_valid_keys(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the characters that MLflow refuses, such as the brackets in "kidney (left)"."""
    if name != "mlflow":
        return dict(values)
    return {re.sub(r"[^/\w.\- ]", "_", key): value for key, value in values.items()}


def _log(tracker: tracking.GeneralTracker, values: Mapping[str, float], step: int) -> None:
    if tracker.name == "wandb":
        # wandb's steps may only rise, but the final test is logged at the best checkpoint's step.
        tracker.log({**values, "step": step})
    else:
        tracker.log(_with_valid_keys(tracker.name, values), step=step)


class Trackers:
    """The open trackers, on the main process. One that fails is dropped, and training goes on."""

    def __init__(self) -> None:
        self._open: dict[str, tracking.GeneralTracker] = {}

    def start(self, config: RunConfig) -> None:
        path = config.folder / IDS
        ids = files.read_json(path) if path.exists() else {}
        for name in check_trackers(config.log_with):
            try:
                ids[name] = self._start(config, name, ids.get(name))
            except Exception as error:  # The clients' errors share no base class.
                raise UserError(
                    f"{name} could not start: {error}. To go on without it, add --log_with []"
                ) from None
            files.write_json(path, ids)

    def _start(self, config: RunConfig, name: str, saved_id: str | None) -> str:
        run_id = saved_id or (None if name in _GIVEN_IDS else uuid.uuid4().hex)
        title = "/".join(config.folder.parts[-3 if config.folder.parent.name == "stages" else -1 :])
        options = _options(name, run_id, title, config.folder)
        tracker = tracking.LOGGER_TYPE_TO_CLASS[name](f"steadyloop-{config.recipe}", **options)
        tracker.start()
        self._open[name] = tracker
        if name == "wandb":
            tracker.tracker.define_metric("*", step_metric="step")
        if not saved_id:  # Some refuse to have a setting changed.
            # A launch's keys say nothing of the experiment, and a mirror's URL may hold a secret.
            plain = settings.as_plain(config)
            flat = dict(
                settings.flatten({key: plain[key] for key in plain if key not in LAUNCH_KEYS})
            )
            tracker.store_init_configuration(_with_valid_keys(name, flat))
        return run_id or _GIVEN_IDS[name](tracker.tracker)

    def log(self, values: Mapping[str, float], step: int) -> None:
        self._each(lambda tracker: _log(tracker, values, step))

    def image(self, name: str, image: np.ndarray, step: int) -> None:
        # The trackers other than wandb have no common way to take images.
        self._each(lambda tracker: tracker.log_images({name: [image]}), "wandb")

    def close(self) -> None:
        self._each(lambda tracker: tracker.finish())
        self._open.clear()

    def _each(self, call: Callable[[Any], None], *only: str) -> None:
        for name in [name for name in self._open if name in only or not only]:
            try:
                call(self._open[name])
            except Exception as error:
                logger.warning(f"{name} failed, and gets nothing more from this launch: {error}")
                del self._open[name]
