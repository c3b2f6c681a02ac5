"""Playing, recording, imitating the recordings, and exporting."""

import resource
import shutil
from pathlib import Path

import datasets
import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

from recipes.cli import main
from recipes.rl import Policy
from recipes.rl.loading import find_policy, load_network
from tests.harness import assert_same_weights, metrics
from tests.rl.helpers import TOYS, trained
from toolkit import UserError

RECALL = {"env": TOYS + "Recall", "network.memory": "gru", "envs": 8, "rollout_steps": 6}
OFFLINE = {"data": "shown", "losses": {"demonstrations": 1}, "demonstration_epochs": 4}


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    return capsys.readouterr().err


def test_an_exported_policy_repeats_a_test_episode():
    tiny = {"steps": 64, "envs": 2, "tasks": 2, "greedy": False, "network.memory": "lstm"}
    task = trained(env="Pendulum-v1", **tiny)["tasks"][1]
    main(["export", "run", "-o", "model"])
    shutil.rmtree("run")

    policy, env = Policy.load("model", device="cpu"), gym.make("Pendulum-v1")
    policy.reset(seed=1)
    (observation, _), total = env.reset(seed=1), 0
    for _ in range(task["ep_length"]):
        observation, reward, *_ = env.step(policy.act(observation))
        total += reward
    assert total == pytest.approx(task["reward"], rel=1e-3)


def test_an_export_keeps_and_prints_what_the_environment_needs(capsys):
    task = {"env": TOYS + "Sign", "env_kwargs.kind": "code", "envs": 2, "steps": 64}
    trained(**task, expert="uniform", teacher_forcing=[1], losses={"imitation": 1})
    capsys.readouterr()
    main(["export", "run", "-o", "model"])
    assert f"env: {TOYS}Sign\n  env_kwargs: {{'kind': 'code'}}" in capsys.readouterr().out
    assert "32 samples of the test set" in Path("model/README.md").read_text()
    main(["record", "model", "--env", task["env"], "--episodes", "3", "-o", "shown"])
    assert len(datasets.load_from_disk("shown")) == 3


def test_success_is_reported_only_where_there_is_one():
    brief = {"steps": 64, "envs": 2, "episode_limit": 4}
    result = trained("costs", env="Pendulum-v1", **brief)
    assert [
        key for key in (*result, *result["tasks"][0], *metrics("costs")[0]) if "success" in key
    ] == []
    assert trained("maze", env="MiniGrid-Empty-8x8-v0", **brief)["success"] == 0
    result = trained("guess", env=TOYS + "Recall", **brief)
    assert 0 < result["success"] == result["reward"] < 1


def test_onnx_takes_every_input_and_the_memory():
    onnxruntime = pytest.importorskip("onnxruntime")
    tiny = {"steps": 0, "tasks": 1, "episode_limit": 2, "network.memory": "lstm"}
    trained(env="MiniGrid-Empty-5x5-v0", **tiny)
    main(["export", "run", "-o", "policy.onnx"])
    assert b".py" not in Path("policy.onnx").read_bytes()
    network, config = load_network(find_policy("run"))
    seen, memory = config.spaces.blank(3), torch.rand(3, 128)
    session = onnxruntime.InferenceSession("policy.onnx")
    outputs = session.run(["choices", "value", "next_memory"], {**seen, "memory": memory.numpy()})
    for actual, expected in zip(
        network.step(seen, memory, np.zeros(3, bool)), outputs, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_play_writes_the_test_episode_as_a_gif(capsys):
    task = trained(steps=0, tasks=2, greedy=False)["tasks"][1]
    main(["play", "run", "-o", "episode.gif", "--seed", "1"])
    assert f"seed 1: reward {task['reward']:g} in" in capsys.readouterr().out
    with Image.open("episode.gif") as gif:
        assert task["ep_length"] // 2 < gif.n_frames <= task["ep_length"] + 1
    assert "episode.gif exists; add --overwrite" in refusal(
        capsys, "play", "run", "-o", "episode.gif"
    )
    other = ("play", "run", "-o", "other.gif", "--env", "Acrobot-v1")
    assert "Acrobot-v1 has other observations" in refusal(capsys, *other)


def test_play_overwrites_when_asked():
    trained(steps=0, tasks=1, episode_limit=3)
    Image.new("RGB", (1, 1)).save("episode.gif")
    main(["play", "run", "-o", "episode.gif", "--overwrite"])
    with Image.open("episode.gif") as gif:
        assert gif.width == 320


def test_record_overwrites_only_a_recording(capsys):
    record = ("record", "--env", RECALL["env"], "--expert", TOYS + "answer", "-o")
    main([*record, "shown", "--episodes", "1"])
    assert "shown exists; add --overwrite" in refusal(capsys, *record, "shown")
    main([*record, "shown", "--episodes", "2", "--overwrite"])
    assert [path.name for path in Path().glob("*shown*")] == ["shown"]
    assert not list(Path().glob(".partial*"))

    Path("shown/notes.txt").write_text("notes")
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk("other")
    for folder in ("shown", "other"):
        assert "is kept" in refusal(capsys, *record, folder, "--overwrite")
    assert set(datasets.load_from_disk("shown")["episode"][:]) == {0, 1}
    assert datasets.load_from_disk("other").column_names == ["text"]


def test_play_imports_no_code_on_a_models_word(capsys):
    trained(**RECALL, steps=0)
    assert "repeat its name as --env" in refusal(capsys, "play", "run", "-o", "a.gif")
    trusted = ("play", "run", "-o", "a.gif", "--env", RECALL["env"])
    assert "draws nothing" in refusal(capsys, *trusted)


def test_recorded_demonstrations_teach_with_memory_across_windows_and_resume_exactly():
    main(["record", "--env", RECALL["env"], "--expert", TOYS + "answer", "-o", "shown"])
    shown = datasets.load_from_disk("shown")
    assert (len(shown), shown.column_names) == (400, ["episode", "action", "observation"])
    assert trained("whole", **RECALL, **OFFLINE, steps=960)["success"] == 1
    trained("halves", **RECALL, **OFFLINE, steps=432, schedule_steps=960)
    trained("halves", **RECALL, **OFFLINE, steps=960)
    assert_same_weights("halves", "whole")

    both = OFFLINE | {"losses": {"demonstrations": 1, "ppo": 1}}
    trained("both", **RECALL, **both, steps=48)
    assert {"train/demonstrations", "train/ppo"} <= metrics("both")[0].keys()


def test_a_policy_records_text_and_masks_for_another():
    task = {"env": TOYS + "Sign", "env_kwargs.kind": "text", "envs": 8, "rollout_steps": 16}
    assert trained("teacher", **task, steps=1024)["success"] == 1
    main(["record", "teacher", "--env", task["env"], "--episodes", "20", "-o", "shown"])
    assert "put the key by the box" in datasets.load_from_disk("shown")["a.b/0"][:]
    assert trained("pupil", **task, **OFFLINE, steps=1024, schedule={"lr": 0.01})["success"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": None}, "has no column `observation`"),
        ({"observation": [[1.0, 2.0]] * 2}, "`observation` must hold 1 numbers a step"),
        ({"observation": [[1.0], [np.nan]]}, "`observation` has missing values or NaN"),
        ({"action": [0, 2]}, "actions beyond the 2 in use"),
    ],
)
def test_demonstrations_that_do_not_fit_are_refused(change, message):
    columns = {"episode": [0, 0], "action": [0, 1], "observation": [[1.0], [0.0]]} | change
    columns = {name: values for name, values in columns.items() if values}
    datasets.Dataset.from_dict(columns).save_to_disk("shown")
    with pytest.raises(UserError, match=message):
        trained(**RECALL, **OFFLINE)
    assert not Path("run").exists()


@pytest.mark.parametrize("words", [("play", "run"), ("record", "run", "--episodes", "4")])
def test_a_full_disk_or_a_dangling_link_gets_one_message_and_loses_nothing(words, capsys):
    trained(steps=0, tasks=1, episode_limit=9)
    main([*words, "-o", "~old [1]/a.gif"])
    before = {path: path.read_bytes() for path in Path("~old [1]").rglob("*") if path.is_file()}
    assert before
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        message = refusal(capsys, *words, "-o", "~old [1]/a.gif", "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write ~old [1]/a.gif: File too large" in message
    assert {p: p.read_bytes() for p in Path("~old [1]").rglob("*") if p.is_file()} == before
    Path("link.gif").symlink_to("nowhere")
    assert "link.gif is a link to nowhere" in refusal(capsys, *words, "-o", "link.gif")
