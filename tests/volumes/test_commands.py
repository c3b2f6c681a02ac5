"""`steadyloop segment` and `Segmenter`: formats, modalities, ensembles and what they write."""

import csv
import resource
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from recipes.cli import main
from recipes.volumes import Config, Segmenter
from recipes.volumes.data.targets import Targets, keep_largest_components
from recipes.volumes.export import export_network
from recipes.volumes.loading import build_network
from tests.volumes.scans import OBLIQUE, TINY, convert, in_ras, save, small_phantom, write_dicom
from toolkit import UserError, load_config

IMAGE = np.int16(small_phantom(7)[0])


def model(path="model", seed=0, **settings):
    """Untrained, with an output layer strong enough to give every label somewhere."""
    torch.manual_seed(seed)
    config = load_config(Config, **TINY | {"model.prune_ratio": 0} | settings)
    network = build_network(config)
    torch.nn.init.normal_(network.decoder.out.weight, std=2)
    export_network(network, config, Path(path))
    return path


def segment(words):
    main(["segment", *words.split()])


def refusal(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        segment(words)
    return capsys.readouterr().err


def voxels(image):
    return np.asanyarray((nibabel.load(image) if isinstance(image, str) else image).dataobj)


def test_each_formats_label_map_lands_on_the_oblique_flipped_scan(capsys):
    nifti = save("in/a.nii", IMAGE, affine=OBLIQUE, axes="SLA")
    convert(nifti, "in/b.nrrd")
    convert(nifti, "in/c.mhd")
    write_dicom(nifti, "in/ward/d")
    Path("in/notes.txt").touch()
    segment(f"{model()} in -o out")
    assert "not scans: 1 (notes.txt)" in capsys.readouterr().err

    expected, scan = in_ras(nibabel.load("out/a.nii")), sitk.ReadImage(nifti)
    assert len(np.unique(expected)) > 1
    for name in ("b.nrrd", "c.mha", "ward/d.nii.gz"):
        assert np.array_equal(in_ras(nibabel.load(convert(f"out/{name}", "x.nii"))), expected)
        np.testing.assert_allclose(
            nibabel.as_closest_canonical(nibabel.load("x.nii")).affine, OBLIQUE, atol=1e-3
        )
    written = sitk.ReadImage("out/b.nrrd")
    assert written.GetSize() == scan.GetSize()
    assert written.GetDirection() == pytest.approx(scan.GetDirection(), abs=1e-5)


def test_results_inside_the_input_folder_are_not_segmented_in_turn():
    save("in/a.nii", IMAGE)
    segment(f"{model()} in -o in/labels")
    segment("model in -o in/labels --overwrite")
    assert list(Path("in/labels").iterdir()) == [Path("in/labels/a.nii")]


def test_an_export_from_python_is_replaced_only_when_asked():
    segmenter = Segmenter.load(model(seed=1))
    model("copy", seed=2)
    with pytest.raises(UserError, match="copy exists"):
        segmenter.export("copy")
    segmenter.export("copy", overwrite=True)
    assert (
        Path("copy/model.safetensors").read_bytes() == Path("model/model.safetensors").read_bytes()
    )


def test_a_file_for_each_modality_is_one_scan(capsys):
    paths = [save(f"in/case_7_000{n}.nii.gz", image) for n, image in enumerate([IMAGE, -IMAGE])]
    segmenter = Segmenter.load(model(channels=2))
    expected = voxels(segmenter(save("joined.nii", np.stack([IMAGE, -IMAGE], -1))))
    segment("model in -o out")
    segment("model in/case_7_0001.nii.gz -o single")
    for folder in ("out", "single"):
        assert [path.name for path in Path(folder).iterdir()] == ["case_7.nii.gz"]
        assert np.array_equal(voxels(f"{folder}/case_7.nii.gz"), expected)
    assert np.array_equal(voxels(segmenter(paths)), expected)
    assert not np.array_equal(voxels(segmenter(paths[::-1])), expected)
    assert "is an input" in refusal(capsys, f"model {paths[0]} -o {paths[1]} --overwrite")


@pytest.mark.parametrize("regions", [{}, {"whole": [1, 2], "core": [2]}])
def test_an_ensemble_averages_probabilities_on_the_scans_grid(regions):
    image = IMAGE.copy()
    image[:3] = 0
    save("scan.nii", image, axes="LSP")
    cropped = {"regions": regions, "preprocessing.crop": True}
    models = [model("a", **cropped), model("b", 1, **cropped, **{"preprocessing.spacing": [2] * 3})]
    members = [Segmenter.load(name).with_probabilities("scan.nii") for name in models]
    for name, (labels, _) in zip(models, members, strict=True):
        assert np.array_equal(voxels(labels), voxels(Segmenter.load(name)("scan.nii")))

    segment("a b scan.nii -o out.nii.gz --probabilities")
    written = nibabel.load("out_probabilities.nii.gz")
    assert np.array_equal(written.affine, nibabel.load("scan.nii").affine)
    mean = np.mean([voxels(probabilities) for _, probabilities in members], 0)
    np.testing.assert_allclose(voxels(written), mean, atol=1e-5)
    assert np.array_equal(voxels("out.nii.gz"), voxels(Segmenter.load(models)("scan.nii")))
    assert in_ras(written)[0, 0, 0] == pytest.approx([0, 0] if regions else [1, 0, 0], abs=1e-5)
    if not regions:
        assert np.array_equal(voxels("out.nii.gz"), voxels(written).argmax(-1))


def test_models_of_other_labels_make_no_ensemble():
    with pytest.raises(UserError, match="b and a differ in their channels, label values"):
        Segmenter.load([model("a"), model("b", labels={"rib": 5, "lung": 6})])


def test_flips_make_the_answer_follow_a_mirrored_scan(capsys):
    window = IMAGE[:16, :16, :16]
    save("in/a.nii", window)
    save("in/b.nii", window[::-1])
    model(**{"augmentation.flip_axes": [0]})
    for flag, follows in (("--flips", True), ("--no-flips", False)):
        segment(f"model in -o out --overwrite {flag}")
        assert np.array_equal(voxels("out/a.nii"), voxels("out/b.nii")[::-1]) == follows
    model("still", **{"augmentation.flip": 0})
    assert "trained without flips" in refusal(capsys, "still in -o new --flips")


def test_a_stray_part_of_a_region_stays_in_the_region_around_it():
    labels = np.uint8([1, 0, 2, 2, 1, 2, 1, 0, 2]).reshape(1, 1, -1)
    plain = keep_largest_components(labels[..., 2:], Targets(Config()))
    assert plain.ravel().tolist() == [2, 2, 1, 0, 0, 0, 0]
    nested = Targets(Config(regions={"core": (2,), "whole": (1, 2)}))
    assert keep_largest_components(labels, nested).ravel().tolist() == [0, 0, 2, 2, 1, 1, 1, 0, 0]


def test_the_table_holds_the_millilitres_of_the_written_label_map():
    save("in/=1+1.nii", IMAGE, affine=OBLIQUE)
    segment(f"{model()} in -o whole")
    segment("model in -o out --largest_component --volumes out/ml.csv")
    labels = voxels("out/=1+1.nii")
    assert 0 < np.count_nonzero(labels) < np.count_nonzero(voxels("whole/=1+1.nii"))
    header, (name, *volumes) = csv.reader(Path("out/ml.csv").read_text().splitlines())
    assert (header, name) == (["scan", "organ_ml", "lesion_ml"], "'=1+1.nii")
    expected = [(labels == value).sum() * 3 / 1000 for value in (1, 2)]
    assert list(map(float, volumes)) == pytest.approx(expected, rel=1e-5)

    in_metres = nibabel.Nifti1Image(labels, np.diag([1e-3, 1.5e-3, 2e-3, 1]))
    in_metres.header.set_xyzt_units("meter")
    assert [*Segmenter.load("model").volumes(in_metres).values()] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["out.nii", "out.nii.gz", "out.nrrd", "out.mha"])
def test_a_full_disk_keeps_the_earlier_result(capsys, name):
    model()
    save("scan.nii", IMAGE)
    Path(name).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        message = refusal(capsys, f"model scan.nii -o {name} --overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {name}: File too large" in message
    assert Path(name).read_text() == "earlier"
    assert not list(Path().glob(".partial*"))


def test_links_tildes_and_clashing_names(capsys):
    model()
    save("~in/a.nii", IMAGE)
    segment("model ~in -o ~/out")
    assert Path("~/out/a.nii").expanduser().is_file()
    Path("same.nii").symlink_to("~in/a.nii")
    assert "is an input" in refusal(capsys, "model same.nii -o ~in/a.nii --overwrite")
    Path("gone").symlink_to("nowhere")
    for words in ("gone -o out", "~in -o gone"):
        assert "gone is a link to nowhere" in refusal(capsys, f"model {words}")
    save("~in/a_probabilities.nii", IMAGE)
    assert "two results would be" in refusal(capsys, "model ~in -o out --probabilities")
    assert not Path("out").exists()
