"""Episodes written to disk: as a GIF to watch, or as demonstrations to imitate."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recipes.rl.config import Config
from recipes.rl.envs.probing import with_spaces
from recipes.rl.envs.seeds import training_seed
from recipes.rl.envs.views import Look
from recipes.rl.episodes import Episode, episode_pool, play
from recipes.rl.networks.actor_critic import ActorCritic
from recipes.rl.pictures import caption
from recipes.rl.trained import find_policy, load_network
from toolkit import Evaluation, UserError, files, format_values, load_config, logger, require
from toolkit.config import check_settings, override

MAX_FRAMES = 600


def load_player(model: str, values: dict[str, Any]) -> tuple[ActorCritic, Config]:
    """A trained network, and its config under `values`, in an environment that fits it."""
    network, saved = load_network(find_policy(model))
    require(
        "env" in values or ":" not in saved.env,
        f"{model} names the Python code {saved.env!r} as its environment. If you trust that code, "
        "repeat its name as --env",
    )
    config = override(saved, {**values, "workers": 0})
    check_settings(config)
    config = with_spaces(override(config, {"expert": None}))
    require(
        config.spaces == saved.spaces,
        f"{config.env} has other observations or actions than {model} was trained on",
    )
    return network, config


def expert_config(source: str | None, values: dict[str, Any]) -> Config:
    config = load_config(Config, source, **values)
    require(config.expert, "name who acts: a MODEL, or an --expert")
    return with_spaces(config)


def write_gif(network: ActorCritic, config: Config, seed: int, out: Path) -> None:
    require(out.suffix.lower() == ".gif", f"{out} must end in .gif")
    require(not out.exists(), f"{out} already exists; choose another name or remove it")
    require(seed >= 0, f"seed must be at least 0, not {seed}")
    with closing(episode_pool(config, rendered=True)) as pool:
        (episode,) = play(network, [seed], pool, config, looks=MAX_FRAMES)
    first, *others = (_frame(look, config.env) for look in episode.looks.values())
    # Slow enough to follow a short episode, and with a rest at the end.
    pause = int(np.clip(6000 / len(episode.looks), 20, 250))
    try:
        with files.atomic(out) as partial:
            pauses = [pause] * len(others) + [1000]
            first.save(partial, "GIF", save_all=True, append_images=others, duration=pauses, loop=0)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None
    logger.info(f"wrote {out}: {caption(episode)}")


def _frame(look: Look, env: str) -> Image.Image:
    frame = look.view if look.scene is None else look.scene
    if frame is None:
        raise UserError(f"the environment {env} draws nothing; it needs the render mode rgb_array")
    return Image.fromarray(frame)


def write_demonstrations(
    network: ActorCritic | None, config: Config, count: int, out: Path
) -> None:
    from recipes.rl.demonstrations import as_dataset

    require(count >= 1, f"episodes must be at least 1, not {count}")
    require(not out.exists(), f"{out} already exists; choose another name or remove it")
    seeds = [training_seed(config.seed, "demonstration", number) for number in range(count)]
    records = []

    def episodes() -> Iterator[Episode]:
        with closing(episode_pool(config)) as pool:
            for episode in play(network, seeds, pool, config, keep_observations=True):
                records.append(episode.record)
                yield episode

    partial = out.with_name(f".partial-{uuid.uuid4().hex[:8]}-{out.name}")
    try:
        partial.mkdir(parents=True)
        as_dataset(episodes(), config.spaces).save_to_disk(partial)
        partial.rename(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    logger.info(f"wrote {out}: {format_values(Evaluation.gather(dict(enumerate(records))).means)}")
