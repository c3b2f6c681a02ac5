"""Finding a trained model from what a user typed."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toolkit.checkpoint.discovery import best_or_newest, checkpoints_under
from toolkit.checkpoint.published import PUBLISHED, fetch
from toolkit.checkpoint.storage import MANIFEST, manifest_of, verify, weights_id
from toolkit.checkpoint.weights import (
    Network,
    Weights,
    load_weights,
    read_safetensors,
    read_weights_file,
)
from toolkit.config.loading import CONFIG_FILE, from_stored
from toolkit.config.run_config import Config
from toolkit.config.settings import read_yaml
from toolkit.data.fingerprints import fingerprint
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
        """Return the saved settings, as the config class `kind`.

        Another recipe's model is refused.
        """
        require(
            self.recipe == kind.recipe,
            f"{self.folder} is a model of the {self.recipe} recipe, not of {kind.recipe}",
        )
        return from_stored(kind, read_yaml(self.folder / CONFIG_FILE), self.folder / CONFIG_FILE)

    def __contains__(self, name: str) -> bool:
        return f"{name}.safetensors" in self.manifest["files"]

    def weights(self, name: str) -> Weights:
        """Return the tensors of the network `name`."""
        require(name in self, f"{self.folder} holds no {name} weights (recipe: {self.recipe})")
        return read_safetensors(self.folder / f"{name}.safetensors")


def find_model(model: str | Path) -> SavedModel | Path:
    """Resolve `model`: a run folder, checkpoint, exported folder, published name or Hub id.

    A published model's file comes back as a path, as does any other existing file or folder, for
    the recipe to read as the original project's checkpoint. A local path wins over a name.
    """
    return _find_model(model, ())


def _find_model(model: str | Path, foreign_files: Sequence[str]) -> SavedModel | Path:
    path, name = user_path(model), str(model).lower().replace("_", "-")
    require_no_dangling_link(path)
    if not path.exists():
        path = fetch(name) if name in PUBLISHED else _download(str(model), foreign_files)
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


def _download(name: str, foreign_files: Sequence[str]) -> Path:
    """Download a Hub model of ours. Of another project's, only `foreign_files` are fetched."""
    near = difflib.get_close_matches(name.lower(), PUBLISHED, n=1)
    hint = f"; did you mean {near[0]}?" if near else ""
    require(is_hub_id(name), f"the model {name} does not exist{hint}")
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=[MANIFEST, *foreign_files]))
        if (folder / MANIFEST).is_file():
            return Path(snapshot_download(name))
        require(
            any((folder / file).is_file() for file in foreign_files),
            f"{name} is not a Steadyloop model; download it, and name its file",
        )
        return folder
    except UserError:
        raise
    except Exception as error:  # The client's errors share no base class.
        cause = type(error).__name__
        raise UserError(
            f"{name} is not on this disk, and the Hub gave no such model ({cause})"
        ) from None


def load_initial_weights(init: str, networks: Mapping[str, nn.Module]) -> None:
    source = _find_model(init, [f"{name}.safetensors" for name in networks])
    for name, module in networks.items():
        if isinstance(source, SavedModel):
            require(name in source, f"{source.folder} holds no {name} weights")
            Network(module).load(source.folder / f"{name}.safetensors")
            continue
        content = read_weights_file(source / f"{name}.safetensors" if source.is_dir() else source)
        nested = (content.get(key) for key in (name, "state_dict"))
        weights = next((part for part in nested if isinstance(part, dict)), content)
        require(
            all(map(torch.is_tensor, weights.values())),
            f"{source} holds no state dict, at its top or under {name!r} or 'state_dict'",
        )
        # Other programs save a tied weight once too.
        ties = Network(module).ties()
        tied = {key: weights[first] for key, first in ties.items() if first in weights}
        load_weights(module, tied | weights, source)


def identity_of(model: str) -> str | None:
    """Return a hash of the weights that `model` stands for now, if they are on this disk."""
    with suppress(UserError):
        if user_path(model).exists():
            source = find_model(model)
            return (
                weights_id(source.folder) if isinstance(source, SavedModel) else fingerprint(source)
            )
    return None
