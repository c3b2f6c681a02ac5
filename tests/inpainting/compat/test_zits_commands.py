"""The original program's config files, command lines and run folders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from recipes import ftr, tsr
from recipes.inpainting.compat.command_lines import ftr_flags, tsr_flags
from tests.harness import ROOT, metrics, run_script
from tests.inpainting import published
from tests.inpainting.tiny import box_hole, photo_folder
from toolkit import UserError, newest_checkpoint
from toolkit.checkpoint import read_results
from toolkit.cli import parse_config

CONFIG = """
SEED: 3407
No_Bar: False
TRAIN_FLIST: train.txt
VAL_FLIST: val.txt
TEST_FLIST: train.txt
TRAIN_MASK_FLIST: ['masks.txt', 'masks.txt']
TEST_MASK_FLIST: masks
MASK_RATE: [0.4, 0.8, 1.0]
BATCH_SIZE: 2
INPUT_SIZE: 32
MAX_ITERS: 2
SAVE_INTERVAL: 1
EVAL_INTERVAL: 2
LOG_INTERVAL: 1
run_title: ''
training_model: {kind: default}
losses:
  l1: {weight_missing: 0, weight_known: 10}
  perceptual: {weight: 0}
  adversarial: {weight: 10, gp_coef: 0.001, mask_as_fake_target: true, allow_scale_mask: true}
  feature_matching: {weight: 100}
  resnet_pl: {weight: 0, weights_path: './'}
optimizers:
  generator: {kind: adam, lr: 1.0e-3}
  discriminator: {kind: adamw, lr: 0.0001}
generator:
  input_nc: 4
  ngf: 4
  n_blocks: 1
  add_out_act: sigmoid
  resnet_conv_kwargs: {ratio_gin: 0.75, ratio_gout: 0.75, enable_lfu: false}
discriminator: {input_nc: 3}
"""
FTR_KEYS = """
START_ITERS: 800000
MIX_ITERS: 808000
Turning_Point: 820000
use_MPE: True
rezero_for_mpe: False
min_sigma: 3.0
max_sigma: 3.75
round: 64
fix_256: False
gen_weights_path0: gen.pth
dis_weights_path0: dis.pth
"""


@pytest.fixture(autouse=True)
def original_files():
    for split, folder, first_seed in (("train", "photos", 0), ("val", "held", 3)):
        paths = sorted(Path(photo_folder(folder, 3, first_seed)).iterdir())
        Path(f"{split}.txt").write_text("\n".join(map(str, paths)))
    Path("masks").mkdir()
    Image.fromarray(box_hole()).save("masks/0.png")
    Path("masks.txt").write_text("masks/0.png")
    Path("config.yml").write_text(CONFIG)


def ftr_config(*argv):
    return parse_config(ftr.Config, ftr_flags(argv, ftr.Config()))


@pytest.mark.slow
def test_an_original_command_line_trains_on_two_processes():
    flags = "--path run --config_file config.yml --nodes 1 --gpus 2 --node_rank 0 --DDP --lama"
    command = [sys.executable, ROOT / "recipes/ftr.py", *flags.split()]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == 0, done.stderr
    assert "2 workers on these devices: cpu" in done.stdout
    assert done.stderr.count("No_Bar") == 1
    assert [row["step"] for row in metrics("run")] == [1, 2]
    assert "val/psnr" in metrics("run")[1]


@pytest.mark.slow
def test_an_original_run_folder_carries_on_untouched():
    published.zits_lama("old", iteration=1000)
    Path("old/config.yml").write_text(CONFIG.replace("MAX_ITERS: 2", "MAX_ITERS: 1001"))
    before = {path: path.read_bytes() for path in Path("old").iterdir()}
    for _ in range(2):
        run_script(
            "recipes/ftr.py", "--path", "old", "--config_file", "config.yml", "--lama"
        ).succeeded()
    assert {path: path.read_bytes() for path in Path("old").glob("*.*")} == before
    assert [row["step"] for row in metrics("old/steadyloop")] == [1001]
    assert len(read_results(Path("old/steadyloop"))) == 1
    state = torch.load(newest_checkpoint("old/steadyloop") / "state.pt")
    for name in ("optimizer", "discriminator_optimizer"):
        assert {int(one["step"]) for one in state[name]["state"].values()} == {1001}


def test_each_key_is_honoured_or_named(capsys):
    Path("config.yml").write_text(CONFIG.replace("MAX_ITERS: 2", "MAX_ITERS: 850001") + FTR_KEYS)
    config = ftr_config("--checkpoints", "run", "--config_file", "config.yml", "--keep", "7")
    assert (config.steps, config.mix_start, config.mix_end) == (50001, 8000, 20000)
    assert (config.size, config.max_size, config.size_period, config.val_size) == (256, 512, 66, 32)
    assert (config.seed, config.keep, config.path, config.lama) == (3407, 7, "run", False)
    assert config.masks.shares == [0.4, 0.4, 0.2]
    assert (config.weight_decay, config.discriminator_weight_decay) == (0, 0.01)
    assert (config.stages.lama.weights, config.stages.lama.discriminator) == ("gen.pth", "dis.pth")
    assert not config.encoder.rezero
    warning = capsys.readouterr().err
    assert all(key in warning for key in ("No_Bar", "TEST_FLIST", "run_title", "add_out_act"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("No_Bar", "NO_SUCH_KEY", "NO_SUCH_KEY is not one of ZITS's keys"),
        ("perceptual: {weight: 0}", "perceptual: {weight: 1}", "perceptual.weight can only be 0"),
        ("MAX_ITERS: 2", "MAX_ITERS: soon", "MAX_ITERS must be a whole number"),
        ("BATCH_SIZE: 2", "BATCH_SIZE: big", "BATCH_SIZE must be a whole number"),
        ("0.8, 1.0", "0.2, 1.0", "MASK_RATE must be three rising numbers"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(old, new, message):
    Path("config.yml").write_text(CONFIG.replace(old, new))
    with pytest.raises(UserError, match=rf"config\.yml: .*{message}"):
        ftr_config("--config_file", "config.yml", "--lama")


def test_launch_flags_are_refused_where_they_cannot_work(monkeypatch):
    with pytest.raises(UserError, match="names GPU 1, but there are 0"):
        ftr_config("--gpus", "2", "--GPU_ids", "0,1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UserError, match="--gpus and --DDP start the processes themselves"):
        ftr_config("--gpus", "2", "--DDP")


def test_tsrs_flags_train_both_phases():
    flags = "--name demo --ckpt_path ckpt --data_path train.txt --validation_path val.txt "
    flags += "--mask_path masks.txt masks.txt --mask_rates [0.4,0.8,1.0] --valid_mask_path masks "
    flags += "--batch_size 3 --image_size 32 --n_layer 2 --n_embd 8 --n_head 2 --print_freq 1 --AMP"
    first = run_script("recipes/tsr.py", *flags.split(), "--train_epoch", 2).succeeded()
    assert "--AMP has no effect" in first.output
    assert [row["step"] for row in metrics("ckpt/demo")] == [1, 2]
    run_script("recipes/tsr.py", *flags.split(), "--train_epoch", 3, "--MaP").succeeded()
    assert [row["step"] for row in metrics("ckpt/demo-MaP")] == [3]


def test_tsr_carries_on_from_the_originals_latest_file():
    published.save("ckpt/old/latest.pth", {"model": published.weights("tsr"), "iterations": 70})
    config = parse_config(tsr.Config, tsr_flags(["--name", "old", "--lr", "1e-4"]))
    assert (config.path, config.init_step) == ("ckpt/old/steadyloop", 70)
    assert (config.schedule.lr, config.epochs, config.mask_predict_from) == (1e-4, 12, 1)
