"""Experts: functions from an environment and its observation to the right action."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from recipes.rl import actions
from recipes.rl.envs.guard import cause_of
from recipes.rl.spaces import MISFITS, Spaces
from toolkit import UserError, require
from toolkit.config import import_user_callable


class Expert:
    """Calls an expert and checks its label: action probabilities, or a continuous action."""

    def __init__(self, name: str, spaces: Spaces) -> None:
        self._name, self._spaces = name, spaces
        self._function = self._find()

    def _find(self) -> Callable[[Any, Any], Any]:
        name, spaces = self._name, self._spaces
        if name == "shortest_path":
            return shortest_path
        if name == "uniform":
            require(not spaces.low, "the expert uniform needs discrete actions")
            return lambda *_: spaces.uniform_label()
        module = name.rpartition(":")[0]
        require(module, f"the expert {name} is not shortest_path, uniform or `module:function`")
        return import_user_callable(name, "the expert")

    def __call__(self, env: Any, observation: Any) -> np.ndarray | None:
        try:
            answer = self._function(env, observation)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"the expert {self._name} crashed with {cause_of(error)}") from error
        if answer is None or self._name == "uniform":
            return answer
        with suppress(*MISFITS):
            label = self._label(answer)
            if np.isfinite(label).all():
                return label
        spaces = self._spaces
        wanted = "numbers" if spaces.is_continuous else "actions, or their probabilities"
        problem = f"but the policy has {spaces.actions} {wanted}"
        problem = "which is not in the action space" if spaces.action_parts else problem
        raise UserError(
            f"the expert {self._name} answered {answer}, {problem}; answer None where there is no "
            "label"
        )

    def _label(self, answer: Any) -> np.ndarray:
        spaces = self._spaces
        if parts := spaces.action_parts:
            return actions.encode(parts, actions.flatten(parts, answer))
        label = np.array(answer, np.float32)
        if not spaces.is_continuous:
            if label.ndim == 0:
                label = (np.arange(spaces.actions) + spaces.first_action == label).astype(
                    np.float32
                )
            if label.min() < 0 or abs(label.sum() - 1) >= 1e-3:
                raise ValueError("not probabilities")
        return label.reshape(spaces.actions)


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
    """The first action of a shortest way to a MiniGrid goal, or None if there is no way.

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
