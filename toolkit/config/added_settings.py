"""Settings that `RunConfig` gained after a release, whose names a subclass may already use.

Such a subclass keeps its field, with its meaning and its place among the positional arguments.
The toolkit then goes by the setting's default.
"""

import copy
import dataclasses
import inspect
from typing import Any, ClassVar

ADDED_SETTINGS = {
    "epochs": None,
    "graphs": True,
    "sync_batch_norm": True,
    "timeout_minutes": 120.0,
    "data_version": None,
}


def shared_setting(config: Any, name: str) -> Any:
    """The value of the added setting `name`, or its default if `config` has taken the name."""
    return ADDED_SETTINGS[name] if name in config._taken_names else getattr(config, name)


def unused_settings(config: Any) -> list[str]:
    """Those at their defaults. They are not saved, as a `translate` may read them as its own."""
    shared = ADDED_SETTINGS.keys() - config._taken_names
    return [name for name in shared if getattr(config, name) == ADDED_SETTINGS[name]]


def yield_taken_names(kind: Any, base: type) -> None:
    """Let `kind`, a subclass of `base` that `dataclass` has yet to see, keep the names it uses."""
    classes = [ancestor for ancestor in kind.__mro__ if ancestor is not base]
    owners = {
        name: ancestor
        for ancestor in reversed(classes)
        for name in ADDED_SETTINGS
        if name in vars(ancestor) or name in inspect.get_annotations(ancestor)
    }
    owners = dict.fromkeys(ADDED_SETTINGS.keys() & kind.key_aliases.keys(), kind) | owners
    kind._taken_names = frozenset(owners)
    if not owners:
        return
    _keep_field_order(kind, base)
    for name, owner in owners.items():
        hint = inspect.get_annotations(owner).get(name, ClassVar[Any])
        kind.__annotations__.setdefault(name, hint)
        if owner is not kind:  # Declared again, since `base` may come before a mixin.
            field = vars(owner).get("__dataclass_fields__", {}).get(name)
            is_field = name in inspect.get_annotations(owner) and field
            setattr(kind, name, copy.copy(field) if is_field else vars(owner).get(name))


def _keep_field_order(kind: Any, base: type) -> None:
    """A field stands where its name first appears, so add a last base that lists them in order."""
    fields = {}
    for ancestor in reversed(kind.__mro__):
        if ancestor is kind or "__dataclass_fields__" in vars(ancestor):
            for name in inspect.get_annotations(ancestor):
                if ancestor is not base or name not in ADDED_SETTINGS:
                    fields[name] = dataclasses.field()
                    fields[name].name = name
    order = dataclasses.make_dataclass("FieldOrder", ())
    vars(order)["__dataclass_fields__"].update(fields)
    kind.__bases__ += (order,)
