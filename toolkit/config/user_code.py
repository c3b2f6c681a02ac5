"""Importing a user's code, which happens only when the user names it in this very launch."""

import importlib
import shlex
import sys
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from toolkit.config import settings
from toolkit.errors import UserError, require


def import_user_module(module: str, what: str) -> ModuleType:
    """Import an installed module, or one in the working folder, which launchers leave off the path.

    Args:
        module: Its dotted name. Python's own modules are refused.
        what: What an error calls it, such as "the environment maze:make".
    """
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    require(not is_standard, f"{what} names a module of Python's own, not one of yours")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(
            f"{what} cannot be imported: {error}. Write `module:name`, for a module that is "
            "installed or in the working folder"
        ) from None


def import_user_callable(name: str, what: str) -> Any:
    """Import the class or function `name`, written `module:attribute`. An error calls it `what`."""
    module, _, attribute = name.rpartition(":")
    found = getattr(import_user_module(module, f"{what} {name}"), attribute, None)
    require(callable(found), f"{what} {name} was not found: {module} defines no {attribute}")
    return found


def require_code_is_named(config: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a config in which a file, and not the user, has set one of its `code_keys`.

    Args:
        config: A `RunConfig`, with everything applied.
        arguments: The flags or keyword arguments of this launch, with nested or dotted keys.
    """
    named = dict(settings.flatten(arguments))
    for key in config.code_keys:
        code = attrgetter(key)(config)
        require(
            not code or named.get(key) == code,
            f"a saved or YAML config names the code {code}, and code is imported only when you "
            f"name it. If you trust it, add --{key} {shlex.quote(str(code))}",
        )
