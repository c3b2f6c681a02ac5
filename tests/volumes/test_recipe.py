"""The recipe from a folder of scans to a model in use."""

import json
import shutil
import signal
from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recipes.cli import main
from recipes.segmentation import train
from recipes.volumes import Config, Segmenter
from tests.harness import Fault, assert_same_weights, final_weights, metrics, results, run_script
from tests.volumes.scans import TINY, decathlon, in_ras, save, small_phantom, two_folders
from toolkit import load_config

IMAGE, LABELS = small_phantom(7)
SPACING = (1, 1.5, 2)


def steadyloop(*words):
    main(list(map(str, words)))


def segmentation(path, *flags, **options):
    tiny = (f"--{key}={value}" for key, value in TINY.items())
    short = ("--steps", 6, "--save_every", 2, "--log_every", 1, "--validate_every", 3)
    random = ("--model.drop_path", 0.3, "--augmentation.warp", 0.5, "--batch_size", 4)
    arguments = ("--path", path, "--data", "data", *tiny, *short, *random, *flags)
    return run_script("recipes/segmentation.py", *arguments, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on scans with gaps in their label values, uneven voxels and turned axes."""
    root = tmp_path_factory.mktemp("trained")
    data = two_folders(root / "data", 6, values=(0, 2, 100), spacing=SPACING, axes="LSP")
    places = {"data": data, "path": str(root / "run"), "cache_dir": str(root / "cache")}
    settings = {"model.features": 4, "schedule.lr": 0.03, "steps": 120, "validate_every": 60}
    train(load_config(Config, **TINY | settings | places))
    return root / "run"


def test_it_learns_and_leaves_scores_and_images(trained):
    (result,) = results(trained)
    assert result["dice/label_2"] > 0.8
    assert result["hd95/label_2"] < 6
    assert {"name", "dice/label_100", "hd95/label_100", "missed"} <= result["tasks"][0].keys()
    tags = EventAccumulator(str(trained / "tensorboard")).Reload().Tags()["images"]
    assert {"val/prediction", "val/policy", "test/prediction", "test/policy"} <= {*tags}
    assert len(list(trained.glob("samples/*.png"))) == 6


@pytest.mark.parametrize("spacing", [SPACING, (0.8, 1.9, 2.3)])
def test_any_orientation_gives_the_same_labels_in_the_world(trained, spacing):
    labels = []
    for axes in ("RAS", "LPI", "SRP"):
        scan = nibabel.load(save(f"{axes}.nii.gz", IMAGE, spacing, axes))
        steadyloop("segment", trained, scan.get_filename(), "-o", f"out/{axes}.nii.gz")
        written = nibabel.load(f"out/{axes}.nii.gz")
        assert written.shape == scan.shape
        assert np.array_equal(written.affine, scan.affine)
        labels.append(in_ras(written))
    assert all(np.array_equal(labels[0], other) for other in labels)
    assert {0, 2} <= {*labels[0].flat} <= {0, 2, 100}
    assert ((labels[0] > 0) == (LABELS > 0)).mean() > 0.97


def test_a_scaled_and_oblique_scan_gets_plain_labels_on_its_own_grid(trained):
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.1, 0) * SPACING)
    nibabel.Nifti1Image(IMAGE[..., None], affine, dtype=np.int16).to_filename("scaled.nii")
    segmenter = Segmenter.load(trained)
    segmenter("scaled.nii").to_filename("labels.nii")
    written, expected = nibabel.load("labels.nii"), segmenter(save("plain.nii", IMAGE, SPACING))
    assert np.array_equal(written.affine, nibabel.load("scaled.nii").affine)
    assert (written.get_data_dtype(), written.shape) == (np.uint8, IMAGE.shape)
    assert (written.get_fdata() == expected.get_fdata()).mean() > 0.999


def test_an_exported_folder_segments_a_folder_of_scans(trained):
    steadyloop("export", trained, "-o", "model")
    save("scans/ward/one.nii", IMAGE, SPACING)
    steadyloop("segment", "model", "scans", "-o", "out")
    expected = Segmenter.load(trained)(nibabel.load("scans/ward/one.nii"))
    assert np.array_equal(in_ras(nibabel.load("out/ward/one.nii")), in_ras(expected))
    assert "100: 'label_100'" in Path("model/README.md").read_text()


@pytest.mark.slow
def test_onnx_gives_the_networks_logits_at_any_batch_size(trained):
    segmenter = Segmenter.load(trained)
    # So small a model scores its tokens all alike, and rounding would choose among them.
    for weight in segmenter.network.encoder.scorers.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    segmenter.export("model")
    steadyloop("export", "model", "-o", "model.onnx")
    windows = torch.randn(3, 1, 16, 16, 16, generator=torch.Generator().manual_seed(1))
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"image": windows.numpy()})
    expected = segmenter.network(windows).detach()
    np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("scan.nii -o scan.nii --overwrite", "scan.nii is an input"),
        ("scan.nii -o pair.nii", "pair.nii exists; add --overwrite"),
        ("scan.nii -o out.png", "must end in .nii or .nii.gz"),
        ("scan.nii -o scan.nii/out.nii", "cannot write scan.nii/out.nii"),
        ("pair.nii -o out.nii", "pair.nii has 2 channel(s), and the model takes 1"),
        ("absent.nii -o out.nii", "absent.nii does not exist"),
        ("scan.nii -o out.nii -c btcv", "has its own settings"),
    ],
)
def test_a_mistake_gets_one_message_and_nothing_is_written(trained, capsys, words, message):
    scans = [save("scan.nii", IMAGE), save("pair.nii", np.stack([IMAGE] * 2, -1))]
    before = {path: path.read_bytes() for path in scans}
    with pytest.raises(SystemExit, match="2"):
        steadyloop("segment", trained, *words.split())
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_testing_needs_only_the_model_and_the_new_scans(trained):
    other = two_folders("other", 3, values=(0, 2, 100), spacing=SPACING)
    train(load_config(Config, mode="test", init=str(trained), val_data=other, path="test"))
    (result,) = results("test")
    assert result["num_tasks_evaled"] == 3
    assert result["dice/label_2"] > 0.8


def test_init_carries_everything_but_an_output_layer_of_another_size(trained):
    data = two_folders("data", 3, values=(0, 1, 1))
    settings = {"model.features": 4, "init": str(trained), "data": data, "steps": 0, "path": "run"}
    train(load_config(Config, **TINY | settings))
    weights, source = final_weights("run"), Segmenter.load(trained).network.state_dict()
    changed = [key for key in source if not torch.equal(weights[f"model.{key}"], source[key])]
    assert changed == ["decoder.out.weight", "decoder.out.bias"]


def test_a_dense_model_learns_regions_from_several_modalities_in_small_scans():
    for number in range(4):
        image, labels = small_phantom(number)
        save(f"data/images/{number}.nii", np.stack([image, labels * 1e6], -1)[:, :, 4:14])
        save(f"data/labels/{number}.nii", labels[:, :, 4:14])
    settings = {"model.prune_ratio": 0, "model.features": 4, "schedule.lr": 0.02, "steps": 200}
    regions = {"whole": [1, 2], "core": [2]}
    train(load_config(Config, data="data", regions=regions, path="run", **TINY | settings))
    (result,) = results("run")
    assert min(result["dice/whole"], result["dice/core"]) > 0.8


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_bits_and_processes_change_nothing():
    decathlon("data", training=3, validation=3)
    segmentation("calm").succeeded()
    assert segmentation("stormy", fault=Fault(5)).codes == [-signal.SIGKILL]
    shutil.rmtree("home/.cache")
    segmentation("stormy", "--workers", 1).succeeded()
    assert_same_weights("stormy", "calm")
    assert metrics("stormy") == metrics("calm")

    segmentation("shared", "--accumulate", 2, processes=2).succeeded()
    shared, calm = ([row["train/loss"] for row in metrics(run)] for run in ("shared", "calm"))
    assert shared == pytest.approx(calm, rel=1e-4)
    assert [task["name"] for task in results("shared")[0]["tasks"]] == [
        f"case_{number}" for number in (3, 4, 5)
    ]


def test_the_demo_needs_no_data():
    train(load_config(Config, steps=1, validate_every=0, **TINY))
    (result,) = json.loads(Path("runs/segmentation/demo/results.json").read_text())
    assert result["tasks"][0]["name"] == "phantom_24"
    assert {"dice/organ", "dice/lesion"} <= result.keys()
