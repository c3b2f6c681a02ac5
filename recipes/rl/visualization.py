"""Drawing episodes: the agent's view, its path from above, its actions over time, and GIFs."""

from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from recipes.rl.config import Config
from recipes.rl.data.episodes import Episode, episode_pool, play
from recipes.rl.envs.sampler import task_seeds
from recipes.rl.envs.views import Snapshot
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.spaces import Spaces
from toolkit import UserError, files, logger, require
from toolkit.data import contact_sheet

_SNAPSHOTS, _FRAMES, _FRAME_SIDE, _PATH_SIDE = 128, 8, 160, 320
_CHART_WIDTH, _LABEL_WIDTH = 640, 64
MAX_GIF_FRAMES = 600


def draw_test_episodes(model: ActorCritic | None, config: Config) -> dict[str, np.ndarray]:
    """Draw the first test episodes, as each kind of contact sheet that the environment allows."""
    try:
        episodes = _watch(model, config, rendered=True)
    except Exception as error:  # Rendering may need a screen or a library that training does not.
        logger.warning(f"drawing without the environment's own rendering, which failed: {error}")
        episodes = _watch(model, config, rendered=False)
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


def _watch(model: ActorCritic | None, config: Config, *, rendered: bool) -> list[Episode]:
    seeds = task_seeds("test", min(config.pictures, config.tasks))
    with closing(episode_pool(config, rendered=rendered)) as pool:
        return list(play(model, seeds, pool, config, snapshots=_SNAPSHOTS))


def caption(episode: Episode) -> str:
    record = episode.record
    return (
        f"seed {record['task_info']['seed']}: reward {record['reward']:.4g} "
        f"in {record['ep_length']} steps"
    )


def _views(episode: Episode) -> list[np.ndarray]:
    steps, frames = list(episode.snapshots), []
    for index in np.unique(np.linspace(0, len(steps) - 1, _FRAMES).round().astype(int)):
        snapshot = episode.snapshots[steps[index]]
        view = snapshot.scene if snapshot.view is None else snapshot.view
        if view is not None:
            frame = ImageOps.contain(Image.fromarray(view), (_FRAME_SIDE, _FRAME_SIDE))
            text, font = f"step {steps[index]}", ImageFont.load_default(12)
            ImageDraw.Draw(frame).text((3, 2), text, "white", font, stroke_width=1, stroke_fill=0)
            frames.append(np.array(frame))
    return frames


def _path(episode: Episode) -> list[np.ndarray]:
    snapshots = [snapshot for snapshot in episode.snapshots.values() if snapshot.position]
    if not snapshots:
        return []
    places = np.array([snapshot.position for snapshot in snapshots])
    if snapshots[0].is_map and snapshots[0].scene is not None:
        ground = Image.fromarray(snapshots[0].scene)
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
    """Draw a row for each action, with time to the right. Bright is likely, or high in range."""
    shades = np.array(episode.action_scores).T
    if spaces.low:
        means = shades[spaces.options :]
        low = np.maximum(spaces.low, -np.abs(means).max())[:, None]
        high = np.minimum(spaces.high, np.abs(means).max())[:, None]
        means[:] = (means - low) / (high - low).clip(min=1e-6)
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


def write_gif(network: ActorCritic, config: Config, seed: int, out: Path) -> Episode:
    """Play the test task `seed`, and write it as an animation."""
    require(out.suffix.lower() == ".gif", f"{out} must end in .gif")
    require(seed >= 0, f"seed must be at least 0, not {seed}")
    with closing(episode_pool(config, rendered=True)) as pool:
        (episode,) = play(network, [seed], pool, config, snapshots=MAX_GIF_FRAMES)
    first, *others = (_frame(snapshot, config.env) for snapshot in episode.snapshots.values())
    # Pauses are in milliseconds. The GIF aims at 6 s in all, and holds its last frame for 1 s.
    pause = int(np.clip(6000 / len(episode.snapshots), 20, 250))
    pauses = [pause] * len(others) + [1000]
    with files.atomic(out) as partial:
        first.save(partial, "GIF", save_all=True, append_images=others, duration=pauses, loop=0)
    logger.info(f"wrote {out}: {caption(episode)}")
    return episode


def _frame(snapshot: Snapshot, env: str) -> Image.Image:
    frame = snapshot.view if snapshot.scene is None else snapshot.scene
    if frame is None:
        raise UserError(f"the environment {env} draws nothing; it needs the render mode rgb_array")
    return Image.fromarray(frame)
