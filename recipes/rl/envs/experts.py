"""Experts: functions from an environment and its observation to the right action."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from recipes.rl.envs.guard import blamed
from recipes.rl.spaces import MISFITS, Spaces
from toolkit import UserError, require
from toolkit.config import import_user_callable


class Expert:
    """An expert function whose answers are checked, and converted to labels."""

    def __init__(self, name: str, spaces: Spaces) -> None:
        self._name, self._spaces = name, spaces
        self._function: Callable[[Any, Any], Any] = shortest_path
        if name == "uniform":
            require(not spaces.low, "the expert uniform needs discrete actions")
        elif name != "shortest_path":
            module = name.rpartition(":")[0]
            require(module, f"the expert {name} is not shortest_path, uniform or `module:function`")
            self._function = import_user_callable(name, "the expert")

    def __call__(self, env: Any, observation: Any, mask: Any = None) -> np.ndarray | None:
        """Return the options' probabilities and the continuous values, or None for no label."""
        spaces = self._spaces
        if self._name == "uniform":
            allowed = np.ones(spaces.options) if mask is None else mask
            choices = np.split(allowed, np.cumsum(spaces.option_counts)[:-1])
            return np.concatenate([flags / flags.sum() for flags in choices], dtype=np.float32)
        with blamed(f"the expert {self._name}"):
            answer = self._function(env, observation)
        if answer is None:
            return None
        with suppress(*MISFITS):
            if np.isfinite(label := self._label(answer)).all():
                return label
        wanted = "numbers" if spaces.low else "actions, or their probabilities"
        problem = f"but the policy has {spaces.actions} {wanted}"
        problem = "which is not in the action space" if spaces.action_parts else problem
        raise UserError(
            f"the expert {self._name} answered {answer}, {problem}; answer None where there is no "
            "label"
        )

    def _label(self, answer: Any) -> np.ndarray:
        spaces = self._spaces
        if spaces.action_parts or spaces.low or np.ndim(answer) == 0:
            return spaces.encode(spaces.flatten(answer))
        probabilities = np.array(answer, np.float32).reshape(spaces.actions)
        if probabilities.min() < 0 or abs(probabilities.sum() - 1) >= 1e-3:
            raise ValueError("not probabilities")
        return probabilities


def is_minigrid(env: Any) -> bool:
    return any(kind.__name__ == "MiniGridEnv" for kind in type(env.unwrapped).__mro__)


_LEFT, _RIGHT, _FORWARD, _PICK_UP, _TOGGLE = 0, 1, 2, 3, 5
_HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))
Place = tuple[int, int]
Cells = dict[Place, tuple[str, str]]


class _State(NamedTuple):
    place: Place
    heading: int
    held: tuple[str, str] | None
    cleared: frozenset[Place] = frozenset()
    """The doors opened and the key taken on the way here."""


def shortest_path(env: Any, observation: Any) -> int | None:
    """Return the first action of a shortest way to a MiniGrid goal, or None if there is none.

    It sees the whole grid, avoids lava, opens doors and fetches a key, but never drops anything.
    """
    require(is_minigrid(env), "the expert shortest_path works in MiniGrid environments only")
    world = env.unwrapped
    cells = tuple(
        (divmod(index, world.width)[::-1], _describe(cell))
        for index, cell in enumerate(world.grid.grid)
        if cell and cell.type != "floor" and not getattr(cell, "is_open", False)
    )
    x, y = world.agent_pos
    held = _describe(world.carrying) if world.carrying else None
    return _first_action(cells, _State((int(x), int(y)), int(world.agent_dir), held))


def _describe(cell: Any) -> tuple[str, str]:
    return "locked" if getattr(cell, "is_locked", False) else cell.type, cell.color


@functools.lru_cache(4096)
def _first_action(layout: tuple[Any, ...], start: _State) -> int | None:
    cells: Cells = dict(layout)
    goals = {place for place, (kind, _) in cells.items() if kind == "goal"}
    first_actions: dict[_State, int | None] = {start: None}
    frontier = deque([start] if goals else [])
    while frontier:
        state = frontier.popleft()
        for action, following in _moves(cells, state):
            if following not in first_actions:
                first_actions[following] = action if state == start else first_actions[state]
                if following.place in goals:
                    return first_actions[following]
                frontier.append(following)
    return None


def _moves(cells: Cells, now: _State) -> Iterator[tuple[int, _State]]:
    (x, y), (across, down) = now.place, _HEADINGS[now.heading]
    ahead = (x + across, y + down)
    kind, colour = cells[ahead] if ahead in cells and ahead not in now.cleared else ("empty", "")
    if kind in ("empty", "goal"):
        yield _FORWARD, now._replace(place=ahead)
    elif kind == "key" and now.held is None:
        yield _PICK_UP, now._replace(held=(kind, colour), cleared=now.cleared | {ahead})
    elif kind == "door" or (kind == "locked" and now.held == ("key", colour)):
        yield _TOGGLE, now._replace(cleared=now.cleared | {ahead})
    yield _LEFT, now._replace(heading=(now.heading - 1) % 4)
    yield _RIGHT, now._replace(heading=(now.heading + 1) % 4)
