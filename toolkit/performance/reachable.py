"""The tensors and Python values that a function can reach, found by following its references."""

import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from toolkit.clock import Clock

# A longer container is data, not a setting, and only its length is watched.
_MOST_ITEMS = 10_000


class _Slot(NamedTuple):
    path: str
    read: Callable[[], Any]
    write: Callable[[Any], Any]


class Reachable:
    """All that `roots` refer to, through closures, globals, containers and attributes.

    An attribute counts if the user's code names it, or if it is a number of a module, a clock or
    an installed library's object. So a step that uses `run.accelerator` does not seem to depend on
    `run.clock`.
    """

    def __init__(self, *roots: Any) -> None:
        self._names = {"forward", "__call__", "__getitem__"}
        known = 0
        while known < len(self._names):  # Newly found code may name attributes already passed.
            known = len(self._names)
            self._seen: dict[int, Any] = {}
            self._slots: list[_Slot] = []
            pending = [(type(root).__name__, root) for root in roots]
            while pending:
                pending += self._visit(*pending.pop())
        self._readers = [slot.read for slot in self._slots]
        self._values = [read() for read in self._readers]

    def of_type(self, kind: Any) -> list[Any]:
        return [value for value in self._seen.values() if isinstance(value, kind)]

    def changed(self) -> str | None:
        """Name a Python value that has changed since, if any has.

        It is quick enough for each step.
        """
        try:
            values = list(map(operator.call, self._readers))
        except (LookupError, AttributeError):
            return "an attribute or item"
        if all(map(operator.is_, values, self._values)):
            return None
        pairs = zip(self._slots, values, self._values, strict=True)
        return next((slot.path for slot, new, old in pairs if not _is_same(new, old)), None)

    def restore(self) -> None:
        """Put the Python values back. Tensors' contents are left as they are."""
        for slot, value in zip(self._slots, self._values, strict=True):
            slot.write(value)

    def _visit(self, path: str, value: Any) -> list[tuple[str, Any]]:
        """Add the slots that `value` holds, and return what it refers to."""
        if id(value) in self._seen or isinstance(value, int | float | str | None):
            return []
        self._seen[id(value)] = value
        first = len(self._slots)
        others = self._look_into(path, value)
        held = [(slot.path, slot.read()) for slot in self._slots[first:]]
        return held + [(path, other) for other in others]

    def _look_into(self, path: str, value: Any) -> list[Any]:
        match value:
            case Tensor():
                if isinstance(value, nn.Parameter):
                    self._add_attribute(f"{path}.requires_grad", value, "requires_grad")
                return []
            case np.random.Generator():
                bits = value.bit_generator
                self._add_generator(path, lambda: bits.state, partial(setattr, bits, "state"))
                return []
            case random.Random():
                self._add_generator(path, value.getstate, value.setstate)
                return []
            case list() | dict():
                self._slots.append(_Slot(path, partial(len, value), partial(_truncate, value)))
                keys = value if isinstance(value, dict) else range(len(value))
                for key in keys if len(value) <= _MOST_ITEMS else ():
                    self._add_item(f"{path}[{key if type(key) in (int, str) else ''}]", value, key)
                return []
            case tuple():
                return list(value[:_MOST_ITEMS])
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case BuiltinMethodType():
                return [value.__self__]
            case property():
                return [value.fget]
            case staticmethod() | classmethod():
                return [value.__func__]
            case FunctionType():
                return self._look_into_function(value)
            case ModuleType() | type() if not _is_users(value):
                return []
        return self._look_into_object(path, value)

    def _look_into_function(self, function: FunctionType) -> list[Any]:
        if not _is_users(function):
            return [getattr(function, "__wrapped__", None)]
        names = _names_in(function.__code__)
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            self._add_item(name, function.__globals__, name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if cell != CellType():  # An empty one has no contents to read.
                self._add_attribute(name, cell, "cell_contents")
        return [function.__defaults__, function.__kwdefaults__]

    def _look_into_object(self, path: str, value: Any) -> list[Any]:
        others: list[Any] = [*value.__bases__] if isinstance(value, type) else [type(value)]
        if isinstance(value, Optimizer):
            self._add_attribute("optimizer.param_groups", value, "param_groups")
            return tree_leaves(list(value.state.values()))
        if isinstance(value, nn.Module):
            path = type(value).__name__
            for members in (value._modules, value._parameters, value._buffers):
                for name in members:
                    self._add_item(f"{path}.{name}", members, name)
            others += [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        if isinstance(value, nn.parallel.DistributedDataParallel):
            return others  # Its other attributes are its own bookkeeping.
        package = str(type(value).__module__).partition(".")[0]
        is_installed = not (_is_users(type(value)) or _is_ours_or_pythons(package))
        has_settings = is_installed or isinstance(value, nn.Module | Clock)
        for name, item in list(getattr(value, "__dict__", {}).items()):
            is_setting = has_settings and isinstance(item, int | float)
            if isinstance(value, type) and name in self._names:
                if isinstance(item, int | float):
                    self._add_attribute(f"{value.__name__}.{name}", value, name)
                others.append(item)
            elif name in self._names or (is_setting and not isinstance(value, type)):
                self._add_item(f"{path}.{name}", vars(value), name)
            elif isinstance(item, Tensor | list):
                # A library's own methods may write to these.
                items = item[:_MOST_ITEMS] if isinstance(item, list) else [item]
                others += (tensor for tensor in items if isinstance(tensor, Tensor))
        return others

    def _add_item(self, path: str, container: Any, key: Any) -> None:
        read, write = (
            partial(operator.getitem, container, key),
            partial(operator.setitem, container, key),
        )
        self._slots.append(_Slot(path, read, write))

    def _add_attribute(self, path: str, owner: Any, name: str) -> None:
        self._slots.append(
            _Slot(path, partial(getattr, owner, name), partial(setattr, owner, name))
        )

    def _add_generator(self, path: str, get_state: Callable, set_state: Callable) -> None:
        state = get_state()
        self._slots.append(_Slot(path, lambda: repr(get_state()), lambda _: set_state(state)))


def _is_users(code: FunctionType | ModuleType | type) -> bool:
    """Tell whether `code` is the user's, and not the toolkit's or an installed library's."""
    if isinstance(code, FunctionType):
        namespace = code.__globals__
    else:
        module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
        namespace = getattr(module, "__dict__", {})
    package = str(namespace.get("__name__")).partition(".")[0]
    if _is_ours_or_pythons(package):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(namespace.get("__file__") or "").parts)


def _is_ours_or_pythons(package: str) -> bool:
    return package == "toolkit" or package in sys.stdlib_module_names


def _names_in(code: CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    texts = (one for one in code.co_consts if isinstance(one, str) and "getattr" in code.co_names)
    return set(code.co_names).union(texts, *map(_names_in, nested))


def _is_same(new: Any, old: Any) -> bool:
    is_value = type(new) is type(old) and isinstance(new, int | float | str)
    return new is old or (is_value and new == old)


def _truncate(container: list | dict, length: int) -> None:
    while len(container) > length:
        container.pop() if isinstance(container, list) else container.popitem()
