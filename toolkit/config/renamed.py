"""Keeping a renamed setting's old name alive in Python."""

import inspect
from abc import ABCMeta
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar


class _Renaming(ABCMeta):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
        kind: Any = super().__new__(cls, name, bases, body)
        for old, new in kind.key_aliases.items():
            # A subclass may give the setting another default under its old name.
            if "." not in new and old in body.get("__annotations__", ()):
                kind.__annotations__[new] = kind.__annotations__.pop(old)
                setattr(kind, new, body[old])
                delattr(kind, old)
        return kind

    def __call__(cls: Any, *args: Any, **values: Any) -> Any:
        # The old name wins, because `dataclasses.replace` passes the new one's current value too.
        for old in values.keys() & cls.key_aliases.keys():
            values[cls.current_name(old)] = values.pop(old)
        return super().__call__(*args, **values)

    def __getattr__(cls, name: str) -> Any:
        return super().__getattribute__(super().__getattribute__("key_aliases").get(name, name))

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """For `help` and editors, which would otherwise show that of `__call__`."""
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


@dataclass
class Renamed(metaclass=_Renaming):
    """A base for a dataclass of settings whose fields have been renamed.

    `key_aliases` maps each old name to its field. On any config group that makes the old name a
    YAML key and a flag. With this base it is a keyword argument and an attribute too.
    """

    key_aliases: ClassVar[dict[str, str]] = {}

    @classmethod
    def current_name(cls, name: str) -> str:
        """The field that `name` is an alias of, or else `name` itself."""
        new = cls.key_aliases.get(name, name)
        return name if "." in new else new

    if not TYPE_CHECKING:  # Or mypy would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            return object.__getattribute__(self, self.current_name(name))

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(self.current_name(name), value)
