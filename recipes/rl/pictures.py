"""Pictures of episodes: the agent's view, its path from above, and its actions over time."""

from collections.abc import Sequence
from contextlib import closing

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from recipes.rl.config import Config
from recipes.rl.envs.seeds import task_seeds
from recipes.rl.episodes import Episode, episode_pool, play
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.spaces import Spaces
from toolkit import UserError, logger
from toolkit.data import contact_sheet

_LOOKS, _FRAMES, _FRAME_SIDE, _PATH_SIDE = 128, 8, 160, 320
_CHART_WIDTH, _LABEL_WIDTH = 640, 64


def draw_test_episodes(model: ActorCritic | None, config: Config) -> dict[str, np.ndarray]:
    """The first test episodes, in whichever pictures the environment can supply."""
    seeds = task_seeds("test", min(config.pictures, config.tasks))
    try:
        episodes = _watch(model, seeds, config, rendered=True)
    except UserError as error:
        logger.warning(f"drawing without the environment's own rendering, because {error}")
        episodes = _watch(model, seeds, config, rendered=False)
    captions = [caption(episode) for episode in episodes]
    rows = {
        "agent_view": [_views(episode) for episode in episodes],
        "trajectory": [_path(episode) for episode in episodes],
        "action_probs": [[_action_chart(episode, config.spaces)] for episode in episodes],
    }
    return {
        name: contact_sheet(cells, captions=captions)
        for name, cells in rows.items()
        if cells and all(cells)
    }


def _watch(
    model: ActorCritic | None, seeds: Sequence[int], config: Config, *, rendered: bool
) -> list[Episode]:
    with closing(episode_pool(config, rendered=rendered)) as pool:
        return list(play(model, seeds, pool, config, looks=_LOOKS))


def caption(episode: Episode) -> str:
    record = episode.record
    return (
        f"seed {record['task_info']['seed']}: reward {record['reward']:.4g} "
        f"in {record['ep_length']} steps"
    )


def _views(episode: Episode) -> list[np.ndarray]:
    steps, frames = list(episode.looks), []
    for index in np.unique(np.linspace(0, len(steps) - 1, _FRAMES).round().astype(int)):
        look = episode.looks[steps[index]]
        view = look.scene if look.view is None else look.view
        if view is not None:
            frame = ImageOps.contain(Image.fromarray(view), (_FRAME_SIDE, _FRAME_SIDE))
            text, font = f"step {steps[index]}", ImageFont.load_default(12)
            ImageDraw.Draw(frame).text((3, 2), text, "white", font, stroke_width=1, stroke_fill=0)
            frames.append(np.array(frame))
    return frames


def _path(episode: Episode) -> list[np.ndarray]:
    looks = [look for look in episode.looks.values() if look.position]
    if not looks:
        return []
    places = np.array([look.position for look in looks])
    if looks[0].is_map and looks[0].scene is not None:
        ground = Image.fromarray(looks[0].scene)
    else:
        ground = Image.new("RGB", (_PATH_SIDE, _PATH_SIDE), "gainsboro")
        centre, span = (places.max(0) + places.min(0)) / 2, np.ptp(places, axis=0).max() or 1
        places = 0.5 + (places - centre) / span * [0.8, -0.8]
    points = [tuple(point) for point in (places * ground.size).tolist()]
    pen = ImageDraw.Draw(ground)
    pen.line(points, "dodgerblue", width=3, joint="curve")
    pen.circle(points[0], 6, "white", "dodgerblue", width=2)
    pen.circle(points[-1], 6, "dodgerblue")
    return [np.array(ground)]


def _action_chart(episode: Episode, spaces: Spaces) -> np.ndarray:
    """A row for each action, with time to the right. Bright is likely, or high in its range."""
    shades = np.array(episode.leanings).T
    if spaces.is_continuous:
        low = np.maximum(spaces.low, -np.abs(shades).max())[:, None]
        high = np.minimum(spaces.high, np.abs(shades).max())[:, None]
        shades = (shades - low) / (high - low).clip(min=1e-6)
    row_height = max(min(400 // spaces.actions, 18), 1)
    grey = Image.fromarray((shades.clip(0, 1) * 255).astype(np.uint8)).resize(
        (_CHART_WIDTH, row_height * spaces.actions), Image.Resampling.BOX
    )
    colours = cv2.applyColorMap(np.array(grey), cv2.COLORMAP_VIRIDIS)[..., ::-1]
    chart = ImageOps.expand(Image.fromarray(colours), (_LABEL_WIDTH, 0, 0, 0), "white")
    pen, font = ImageDraw.Draw(chart), ImageFont.load_default(12)
    for action in range(0, spaces.actions, -(-14 // row_height)):
        pen.text((0, action * row_height + 1), f"action {action}", "black", font)
    return np.array(chart)
