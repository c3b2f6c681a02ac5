"""Finding a trained model from what a user typed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import best_or_newest, checkpoints_under
from toolkit.checkpoint.storage import manifest_of, verify
from toolkit.checkpoint.weights import Weights, read_safetensors
from toolkit.config.loading import saved_config
from toolkit.config.run_config import Config, RunConfig
from toolkit.errors import UserError, require, require_no_dangling_link
from toolkit.files import is_hub_id, user_path


@dataclass(frozen=True)
class SavedModel:
    """A verified checkpoint or exported folder: a config, and weights by name."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def recipe(self) -> str:
        return self.manifest["recipe"]

    def config(self, kind: type[Config]) -> Config:
        """The saved settings, as the config class `kind`. Another recipe's model is refused."""
        require(
            self.recipe == kind.recipe,
            f"{self.folder} is a model of the {self.recipe} recipe, not of {kind.recipe}",
        )
        return saved_config(kind, self.folder)

    def __contains__(self, name: str) -> bool:
        return f"{name}.safetensors" in self.manifest["files"]

    def weights(self, name: str) -> Weights:
        """The tensors of the network `name`."""
        require(name in self, f"{self.folder} holds no {name} weights (recipe: {self.recipe})")
        return read_safetensors(self.folder / f"{name}.safetensors")


def find_model(model: str | Path) -> SavedModel | Path:
    """Resolve `model`: a run folder, checkpoint, exported folder or Hub id.

    Any other existing file or folder comes back as a path, for the recipe to read as the
    original project's checkpoint.
    """
    path = user_path(model)
    require_no_dangling_link(path)
    if not path.exists():
        path = _download(str(model))
    if path.is_file() and manifest_of(path.parent):
        path = path.parent
    candidates = checkpoints_under(path) if path.is_dir() else []
    if not candidates:
        require(not (path / "run.json").exists(), f"the run {path} has no checkpoint yet")
        return path
    folder = candidates[0] if len(candidates) == 1 else best_or_newest(path)
    if folder is None:
        raise UserError(f"every checkpoint in {path} is damaged")
    return SavedModel(folder, verify(folder))


def tested_init(config: RunConfig) -> SavedModel | Path | None:
    """The model that `config` tests from `init`, if it does. That model brings its own settings."""
    is_tested = config.mode == "test" and not run_folder.origin(config)
    return find_model(config.init) if config.init and is_tested else None


def _download(name: str) -> Path:
    require(is_hub_id(name), f"the model {name} does not exist")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name))
    except Exception as error:  # The client's errors share no base class.
        cause = type(error).__name__
        raise UserError(
            f"{name} is not on this disk, and the Hub gave no such model ({cause})"
        ) from None
