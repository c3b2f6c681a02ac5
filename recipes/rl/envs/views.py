"""Snapshots of an environment, for visualization."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from recipes.rl.envs.experts import is_minigrid
from recipes.rl.spaces import Observation, Spaces

_SIDE = 320


@dataclass
class Snapshot:
    """One moment of an episode. An environment may offer any of these."""

    scene: np.ndarray | None = None
    """The environment's own rendering."""
    view: np.ndarray | None = None
    """The agent's own view."""
    position: tuple[float, float] | None = None
    """The agent's position, seen from above."""
    is_map: bool = False
    """Whether `position` is a place in `scene`, as fractions of its width and height."""

    @property
    def is_blank(self) -> bool:
        """Whether the view is all black, as it is in some games once the episode is over."""
        return self.view is not None and not self.view.any()


def take_snapshot(env: Any, spaces: Spaces, seen: Observation, info: Mapping[str, Any]) -> Snapshot:
    core = env.unwrapped
    if is_minigrid(env):
        x, y = core.agent_pos
        centre = ((x + 0.5) / core.width, (y + 0.5) / core.height)
        return Snapshot(_fit(core.get_frame()), _fit(core.get_frame(agent_pov=True)), centre, True)
    images = (seen[name] for name, source in spaces.inputs.items() if source.kind == "pixels")
    # A stack of frames is shown by its latest.
    image = next((pixels[-1] if pixels.ndim == 4 else pixels for pixels in images), None)
    view = None if image is None else _fit(image if image.shape[2] == 3 else image[..., -1])
    return Snapshot(_render(env), view, _position(core, info))


def _render(env: Any) -> np.ndarray | None:
    if getattr(env.unwrapped, "render_mode", None) != "rgb_array":
        return None
    frame = env.render()
    return None if frame is None else _fit(frame)


def _fit(frame: np.ndarray) -> np.ndarray:
    image = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
    method = Image.Resampling.NEAREST if max(image.size) < _SIDE else Image.Resampling.BOX
    return np.array(ImageOps.contain(image, (_SIDE, _SIDE), method))


def _position(core: Any, info: Mapping[str, Any]) -> tuple[float, float] | None:
    if "x_position" in info:
        return float(info["x_position"]), float(info.get("y_position", 0))
    if type(core).__module__.startswith("vizdoom"):
        from vizdoom import GameVariable

        read = core.game.get_game_variable
        return read(GameVariable.POSITION_X), read(GameVariable.POSITION_Y)
    return None
