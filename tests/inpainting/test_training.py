"""Whole runs of the three recipes."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from recipes import ftr, ssu, tsr
from tests.harness import (
    ROOT,
    Fault,
    assert_same_weights,
    final_weights,
    free_port,
    in_processes,
    metrics,
    results,
    run_script,
)
from tests.inpainting.tiny import photo_folder, tiny_config, tiny_file
from toolkit import Run, UserError, launch, load_config, newest_checkpoint


def train(path, *flags, **options):
    return run_script("recipes/ftr.py", "-c", tiny_file(), "--path", path, *flags, **options)


def test_one_command_trains_every_stage(zits_run):
    for folder, key in (("stages/lama", "psnr"), ("stages/tsr", "f1"), ("stages/ssu", "loss")):
        assert key in results(zits_run / folder)[0]
    saved = {path.stem for path in newest_checkpoint(zits_run).glob("*.safetensors")}
    assert saved == {"generator", "encoder", "transformer", "upsampler", "discriminator"}
    assert [row["step"] for row in metrics(zits_run)] == [1, 2, 3, 4]
    assert {"train/grad_penalty", "train/gen_fm"} <= metrics(zits_run)[0].keys()
    assert Image.open(zits_run / "samples/test-00000004.png").width > 4 * 48

    last, first = final_weights(zits_run), final_weights(zits_run / "stages/tsr")
    assert all(torch.equal(last[key], tensor) for key, tensor in first.items())
    assert last["encoder.alpha1"] != 0
    state = torch.load(newest_checkpoint(zits_run) / "state.pt")
    assert state["optimizer"]["state"][0]["step"] == 3 + 4  # Adam goes on from LaMa's.


def test_zits_starts_out_equal_to_its_lama(zits_run, capsys):
    lama = zits_run / "stages/lama"
    given = {
        f"stages.{name}.weights": str(zits_run / "stages" / name) for name in ("lama", "tsr", "ssu")
    }
    ftr.train(tiny_config(path="run", steps=0, data=str(zits_run.parent / "photos"), **given))
    assert not Path("run/stages").exists()
    for ours, its in zip(results("run")[0]["tasks"], results(lama)[0]["tasks"], strict=True):
        assert ours == its | {f"{maps}_structure_psnr": its["psnr"] for maps in ("true", "known")}
    assert f"stage lama is pretrained: {lama}" in capsys.readouterr().out


def last_step(folder):
    return metrics(folder)[-1]["step"]


def test_epochs_set_the_length_of_the_last_stage_alone():
    data = ["--data", photo_folder("photos", 6), "--val_data", photo_folder("val", 1, 50)]
    launch(ftr.train, ftr.Config, ["-c", tiny_file(), "--path", "run", "--epochs", "2", *data])
    assert last_step("run") == 2
    assert [last_step(f"run/stages/{name}") for name in ("lama", "tsr", "ssu")] == [3, 3, 3]


def test_tsr_counts_epochs_without_being_given_steps():
    data = ["--data", photo_folder("photos", 6), "--val_data", photo_folder("val", 1, 50)]
    flags = "--path run --epochs 2 --batch_size 4 --transformer.size 32 --threads 1"
    launch(tsr.train, tsr.Config, [*flags.split(), *data])
    assert last_step("run") == 3


@pytest.mark.parametrize("processes", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_kills_in_any_stage_change_no_bit(processes):
    flags = ("--data", photo_folder("photos", 5), "--ema_decay", 0.5)
    train("calm", *flags, processes=processes).succeeded()
    faults = [
        Fault(2, while_saving=True),  # LaMa
        Fault(3, recipe="tsr"),
        Fault(1, recipe="ssu"),  # Before the stage's first checkpoint.
        Fault(1, recipe="ftr"),  # Between the last stage's start and its first checkpoint.
        Fault(3, while_saving=True),
    ]
    for fault in faults:
        killed = train("stormy", *flags, processes=processes, fault=fault)
        assert killed.codes[0] == -signal.SIGKILL, killed.output
    assert "resuming at step 2" in train("stormy", *flags, processes=processes).succeeded().output
    assert_same_weights("stormy", "calm")
    assert metrics("stormy") == metrics("calm")


def gradients_of_two_steps(config):
    """In float64, so that what is left is not rounding."""
    seen, optimize, training_inputs = [], ftr.optimize, ftr.training_inputs

    def optimize_doubles(generator, restorer, discriminator, *others):
        optimize(generator.double(), restorer, discriminator.double(), *others)

    def double_inputs(*arguments):
        batch = training_inputs(*arguments)
        batch["structure"] = batch["structure"].round(decimals=2)
        return {key: maps.double() for key, maps in batch.items()}

    def keep(optimizer, *_):
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        seen.append(torch.cat([p.grad.flatten() for p in parameters if p.requires_grad]))

    # This is a process of its own, so nothing needs putting back.
    ftr.optimize, ftr.training_inputs = optimize_doubles, double_inputs
    ftr.plan_stages = lambda *_: {}
    Run.checkpoints_to_test = lambda _: ()
    register_optimizer_step_pre_hook(keep)
    ftr.train(config)
    return seen


@pytest.mark.parametrize("accumulate", [1, 2])
def test_two_processes_give_the_gradients_of_one(accumulate):
    changes = {"steps": 2, "batch_size": 4, "accumulate": accumulate, "mix_end": 4}
    losses = {"r1": 1.0, "adversarial": 1.0, "feature_matching": 10.0}
    config = tiny_config(
        data=photo_folder("photos", 5), losses=losses, **changes, **{"generator.blend": False}
    )
    (alone,) = in_processes(1, gradients_of_two_steps, config).succeeded().values
    assert len(alone) == 4
    for shared in (
        in_processes(2, gradients_of_two_steps, replace(config, path="two")).succeeded().values
    ):
        for actual, expected in zip(shared, alone, strict=True):
            assert expected.abs().max() > 1e-3
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_eleven_photos_score_the_same_on_any_number_of_processes(zits_run):
    shutil.copytree(zits_run, "run")
    flags = ("--path", "run", "-m", "test", "--val_data", photo_folder("other", 11, 100))
    for count in (1, 2, 3):
        run_script("recipes/ftr.py", *flags, "--scores", "zits", processes=count).succeeded()
    first, *others = results("run")[1:]
    assert others == [first, first]
    assert (first["num_tasks_evaled"], first["data"]) == (11, "other")
    assert [task["name"] for task in first["tasks"]] == [f"{n}.png" for n in range(100, 111)]
    assert first["zits_psnr"] == pytest.approx(first["psnr"] + 1, abs=0.01)
    assert first["zits_ssim"] > first["ssim"]
    assert any(key.startswith("hole_") and key.endswith("/telea_psnr") for key in first)


@pytest.mark.parametrize(("blend", "steps", "share"), [(False, 200, 0.9), (True, 80, 0.95)])
def test_lama_learns(blend, steps, share):
    changes = {"generator.blend": blend, "losses.adversarial": 0, "losses.feature_matching": 0}
    photos, unseen = photo_folder("photos", 32), photo_folder("unseen", 8, first_seed=100)
    common = {"lama": True, "data": photos, "val_data": unseen, "save_every": 0, **changes}
    ftr.train(tiny_config(path="before", steps=0, **common))
    ftr.train(tiny_config(path="after", steps=steps, schedule={"lr": 1e-2}, **common))
    assert results("after")[0]["hole_l1"] < share * results("before")[0]["hole_l1"]
    assert not list(Path("after").glob("checkpoints/*/discriminator*"))


@pytest.mark.parametrize(
    ("recipe", "changes", "key"),
    [
        (tsr, {"transformer": {"size": 32, "width": 16}, "schedule.lr": 1e-2}, "train/edge_loss"),
        (ssu, {"size": 24}, "train/large_loss"),
    ],
)
def test_the_structure_networks_learn(recipe, changes, key):
    settings = {"path": "run", "data": photo_folder("photos", 5), "steps": 45, "log_every": 5}
    recipe.train(load_config(recipe.Config, threads=1, batch_size=4, **settings, **changes))
    losses = [row[key] for row in metrics("run")]
    assert losses[-1] < 0.6 * losses[0]
    assert list(Path("run/samples").glob("*.png"))


def test_the_ema_trails_the_weights_and_is_what_gets_tested():
    ftr.train(tiny_config(path="run", lama=True, ema_decay=0.9, keep=0, steps=2))
    ftr.train(tiny_config(path="raw", lama=True, steps=2))
    first, second = (Path(f"run/checkpoints/step-0000000{step}") for step in (1, 2))
    key = "convt4.weight"
    before, after = (load_file(one / "generator.safetensors")[key] for one in (first, second))
    average = load_file(second / "generator_average.safetensors")[key]
    torch.testing.assert_close(average, 0.1 * before + 0.9 * after)
    assert results("run")[0]["tasks"] != results("raw")[0]["tasks"]


def test_data_may_move_but_not_change():
    ftr.train(tiny_config(path="run", lama=True, steps=1, data=photo_folder("here", 4)))
    Path("here").rename("there")
    ftr.train(tiny_config(path="run", lama=True, steps=2, data="there"))
    assert metrics("run")[-1]["step"] == 2
    Path("there/003.png").unlink()
    with pytest.raises(UserError, match="the content of data and val_data differs"):
        ftr.train(tiny_config(path="run", lama=True, data="there"))


def test_an_unreadable_photo_is_reported_and_skipped_the_same_way():
    photo_folder("photos", 4)
    Path("photos/broken.jpg").write_bytes(b"\xff\xd8 not really")
    flags = ("--lama", "--data", "photos", "--val_data", photo_folder("val", 1, 50))
    outputs = [train(run, *flags, "--workers", n).succeeded().output for run, n in ("a0", "b2")]
    assert [output.count("broken.jpg is not an image") for output in outputs] == [1, 1]
    assert_same_weights("a", "b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data nowhere", "nowhere does not exist"),
        ("--data empty", "the folder empty holds no images"),
        ("--generator.widht 4", "unknown setting generator.widht; did you mean generator.width?"),
        ("--steps many", "steps must be a whole number, not 'many'"),
        ("--size 50", "size must be a multiple of 8"),
        ("--init missing.pth", "missing.pth does not exist"),
        ("--stages.tsr.weights missing.pth", "missing.pth does not exist"),
        ("--stages.ssu.accumulate 4", "stage ssu, batch_size 6 cannot be shared"),
        ("--losses.perceptual 1 --losses.perceptual_network a.pth", "a.pth does not exist"),
        ("--val_masks nowhere", "nowhere does not exist"),
        ("--data empty --stream --epochs 1", "a stream has no length to count epochs by"),
        ("-m test", "has no checkpoint to test"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(flags, message):
    Path("empty").mkdir()
    refused = train("run", *flags.split())
    assert refused.codes == [2]
    assert refused.output.count("error:") == 1
    assert message in refused.output
    assert "Traceback" not in refused.output
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_cpu_profile_cooperates_and_a_killed_launcher_takes_its_workers_along():
    profile = ROOT / "accelerate_configs/cpu_multi.yaml"
    start = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", profile]
    flags = ["-c", tiny_file(), "--lama", "--path", "run", "--steps", "100000"]
    command = [*start, "--main_process_port", str(free_port()), ROOT / "recipes/ftr.py", *flags]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [*command, "--validate_every", "2"], stdout=subprocess.PIPE, text=True, env=environment
    ) as launcher:
        try:
            lines = []
            for line in launcher.stdout:
                lines.append(line)
                if "step 4: val" in line:
                    break
            workers = psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    _, alive = psutil.wait_procs(workers, timeout=30)
    survivors = [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]
    for one in survivors:
        one.kill()
    assert len(workers) >= 2
    assert not survivors
    assert sum(line.startswith("2 workers on these devices: cpu") for line in lines) == 1
    assert newest_checkpoint("run")
