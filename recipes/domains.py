"""Which domain a MODEL belongs to, for the commands that take a model of any recipe."""

import pkgutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.inpainting.compat.downloads import fetch_if_published
from toolkit import UserError

if TYPE_CHECKING:
    from toolkit.checkpoint import SavedModel

# The domain of each recipe whose models can be used and exported.
DOMAINS = {"ftr": "inpainting", "tracker": "tracking", "policy": "rl", "segmentation": "volumes"}


def find_domain(name: str) -> tuple["SavedModel | Path", str]:
    """The model that a user named, and the package under `recipes` that reads it."""
    from toolkit.checkpoint import find_model, read_weights_file

    model = find_model(fetch_if_published(name))
    domain = _domain_of_original(model) if isinstance(model, Path) else DOMAINS.get(model.recipe)
    if domain:
        return model, domain
    if isinstance(model, Path) and model.is_file():
        read_weights_file(model)  # If it is damaged, this says how.
    raise UserError(f"{name} is not a model that can be exported or served")


def _domain_of_original(path: Path) -> str | None:
    """The domain that reads this checkpoint of an original project. AllenAct's cannot be read."""
    for domain in ("inpainting", "tracking", "volumes"):
        # Another domain's file may be refused, and so may a domain whose extra is not installed.
        with suppress(UserError):
            if pkgutil.resolve_name(f"recipes.{domain}.loading:is_original_checkpoint")(path):
                return domain
    return None
