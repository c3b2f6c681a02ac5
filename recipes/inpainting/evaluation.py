"""Validation and tests for the three recipes, each with a contact sheet of examples."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from einops import repeat
from tabulate import tabulate
from torch import nn
from torch.nn import functional as F

from recipes.inpainting import metrics
from recipes.inpainting.config import FtrConfig, TsrConfig
from recipes.inpainting.data.masks import ValidationHoles
from recipes.inpainting.data.samples import StructureSamples, UpsamplerSamples, ValidationSamples
from recipes.inpainting.data.splits import Data, Lines
from recipes.inpainting.model import InpaintingModel
from recipes.inpainting.networks.tensors import to_floats, to_uint8
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.structure.guidance import StructureRestorer, transformer_inputs
from toolkit import Evaluation, Run, evaluating, logger
from toolkit.data import Photos, contact_sheet, evaluation_loader, evaluation_sample

_BATCH_SIZE = 4
_SHOWN = 4
_HEADLINE = ("psnr", "ssim", "hole_l1")
Scorer = Callable[[np.ndarray, np.ndarray, np.ndarray], dict[str, float]]
# Smaller images are enlarged, or the titles and captions would not fit.
_SMALLEST_CELL = 128


class Evaluator:
    """Scoring on held-out photos, which are squashed to `val_size` and have fixed holes."""

    def __init__(self, data: Data, restorer: StructureRestorer | None, run: Run[FtrConfig]) -> None:
        self._run, self._data, self._restorer = run, data, restorer
        self._samples = ValidationSamples(run.config.val_size, data.validation_holes)
        self._learned = metrics.LearnedScores(run.config.scores, run.device)
        self.last_sheet: Path | None = None
        """The latest contact sheet."""

    def validate(self, generator: nn.Module) -> Evaluation:
        """Score the validation photos, and draw the first few."""
        model = InpaintingModel(self._run.config, generator, self._restorer)
        evaluation = self._evaluate(model, self._data.validation, self._samples, metrics.score)
        self._show("val", model, self._data.validation, evaluation.tasks[:_SHOWN])
        return evaluation

    def test(self, generator: nn.Module) -> Evaluation:
        """Score the test photos and the baselines, by hole size too. Draw the best and worst."""
        model = InpaintingModel(self._run.config, generator, self._restorer)
        config, photos, samples = self._run.config, self._data.test, self._samples
        if self._restorer:
            lines = self._data.detected_lines(photos, self._restorer.detector, self._run.device)
            samples = StructureSamples(samples.side, samples.holes, config.structure, lines)
        evaluation = self._evaluate(model, photos, samples, self._test_scores)
        tasks = evaluation.tasks
        evaluation.means |= self._learned.finish(len(tasks))
        keys = [*(prefix + key for prefix in ("", "telea_") for key in _HEADLINE), "fill_psnr"]
        rows = []
        for band, members in [*metrics.group_by_hole_size(tasks), ("all", tasks)]:
            means = {key: fmean(task[key] for task in members) for key in keys}
            rows.append({"hole %": band, "photos": len(members), **means})
            if band != "all":
                evaluation.means |= {f"hole_{band}/{key}": value for key, value in means.items()}
        formats = ["", "", *[".2f", ".3f", ".4f"] * 2, ".2f"]
        logger.info(tabulate(rows, headers="keys", floatfmt=formats))
        ranked = sorted(tasks, key=lambda task: -task["psnr"])
        self._show("test", model, self._data.test, ranked[:_SHOWN] + ranked[_SHOWN:][-_SHOWN:])
        return evaluation

    def test_sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a test image and its hole."""
        return self._sample(self._data.test, index)

    def _test_scores(
        self, true: np.ndarray, filled: np.ndarray, hole: np.ndarray
    ) -> dict[str, float]:
        return {
            **metrics.score(true, filled, hole),
            **(metrics.zits_scores(true, filled) if "zits" in self._run.config.scores else {}),
            **self._learned.add(true, filled),
            **metrics.baseline_scores(true, hole),
        }

    def _evaluate(
        self, model: InpaintingModel, photos: Photos, samples: ValidationSamples, scorer: Scorer
    ) -> Evaluation:
        records = {}
        for indices, batch in evaluation_loader(
            photos, samples, batch_size=_BATCH_SIZE, workers=self._run.workers
        ):
            trues, holes = batch["image"].numpy(), batch["mask"].numpy()
            filled, _ = model.fill(trues, holes)
            for index, true, result, hole in zip(indices, trues, filled, holes, strict=True):
                name = photos.names[index]
                records[index] = {"name": name, **scorer(true, result, hole), "hole": hole.mean()}
            if model.restorer and "true_structure" in batch:
                structures = {
                    "true_structure_psnr": to_floats(batch)["true_structure"].contiguous(),
                    "known_structure_psnr": model.restorer.restore(trues, holes, rounds=0),
                }
                for key, structure in structures.items():
                    filled, _ = model.fill(trues, holes, structure)
                    for index, true, result in zip(indices, trues, filled, strict=True):
                        records[index][key] = metrics.psnr(true, result)
        evaluation = Evaluation.gather(records)
        del evaluation.means["hole"]
        return evaluation

    def _sample(self, photos: Photos, index: int) -> tuple[np.ndarray, np.ndarray]:
        sample = evaluation_sample(photos, self._samples, index)
        return sample["image"], sample["mask"]

    def _show(self, name: str, model: InpaintingModel, photos: Photos, tasks: list[dict]) -> None:
        if not self._run.accelerator.is_main_process:
            return
        samples = [self._sample(photos, photos.names.index(task["name"])) for task in tasks]
        captions = [f"{task['name']}: {task['psnr']:.1f} dB" for task in tasks]
        self.last_sheet = self._run.log_image(name, comparison_sheet(model, samples, captions))


def evaluate_transformer(
    model: nn.Module,
    photos: Photos,
    run: Run[TsrConfig],
    masks: ValidationHoles,
    lines: Lines,
    detector: WireframeDetector | None,
) -> Evaluation:
    """Score precision, recall and F1 inside the holes, after one pass of the transformer."""
    size = run.config.transformer.size
    sigma = run.config.structure.sigma_at(size)
    samples = StructureSamples(size, masks, run.config.structure, lines)
    records: dict[int, dict] = {}
    for indices, batch in evaluation_loader(photos, samples, batch_size=4, workers=run.workers):
        rgbs, holes, trues = (batch[key].numpy() for key in ("image", "mask", "true_structure"))
        inputs = transformer_inputs(rgbs, holes, size, sigma, detector)
        image, mask, known = (inputs[key].to(run.device) for key in ("image", "mask", "structure"))
        with evaluating(model) as transformer:
            probabilities = transformer(image, mask, known, mask).sigmoid()
        completed = to_uint8(torch.where(mask > 0, probabilities, known))
        if not records:
            maps = (to_uint8(known), completed, trues)
            columns = [rgbs, *(map(draw_structure, structures, holes) for structures in maps)]
            rows = list(zip(*columns, strict=True))
            run.log_image("structure", contact_sheet(rows, ["image", "input", "completed", "true"]))
        for index, hole, structure, true in zip(indices, holes, completed, trues, strict=True):
            counts = metrics.count_matches("edge", structure[hole, 0], true[hole, 0])
            counts |= metrics.count_matches("line", structure[hole, 1], true[hole, 1])
            records[index] = {"name": photos.names[index], **counts}
    evaluation = Evaluation.gather(records)
    means = metrics.match_scores("edge", evaluation.means)
    means |= metrics.match_scores("line", evaluation.means)
    f1, tasks = (means["edge_f1"] + means["line_f1"]) / 2, evaluation.tasks
    return Evaluation(tasks, {"f1": f1, **means, "num_tasks_evaled": len(tasks)})


def evaluate_upsampler(
    model: nn.Module, photos: Photos, samples: UpsamplerSamples, run: Run
) -> Evaluation:
    """Score the cross-entropy of the doubled line maps."""
    records: dict[int, dict] = {}
    for indices, batch in run.evaluation_batches(photos, samples, batch_size=4):
        batch = to_floats(batch)
        with evaluating(model) as upsampler:
            logits, _ = upsampler(batch["input"])
        if not records:
            enlarged = F.interpolate(batch["input"], scale_factor=2)
            columns = (enlarged, logits.sigmoid(), batch["large"])
            rows = list(zip(*(to_uint8(1 - maps)[..., 0] for maps in columns), strict=True))
            run.log_image("lines", contact_sheet(rows, ["input", "doubled", "true"]))
        errors = F.binary_cross_entropy_with_logits(logits, batch["large"], reduction="none")
        for index, loss in zip(indices, errors.mean((1, 2, 3)), strict=True):
            records[index] = {"name": photos.names[index], "loss": loss}
    return Evaluation.gather(records)


def draw_structure(structure: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Draw black edges and blue lines over a tinted hole, as an RGB image."""
    background = np.where(hole[..., None], (255, 228, 190), 255)
    edges, lines = structure[..., :1] / 255, structure[..., 1:] / 255
    return (background * (1 - edges) * (1 - lines) + lines * (0, 90, 255)).astype(np.uint8)


def comparison_sheet(
    model: InpaintingModel,
    samples: Sequence[tuple[np.ndarray, np.ndarray]],
    captions: Sequence[str] = (),
) -> np.ndarray:
    """Draw a row for each (image, hole): the hole, Telea's fill, any structure, ours, the truth."""
    rows = []
    for true, hole in samples:
        (filled,), structures = model.fill(true[None], hole[None])
        guide = [] if structures is None else [draw_structure(structures[0], hole)]
        holed = np.where(hole[..., None], np.array((255, 140, 60), np.uint8), true)
        cells = [holed, metrics.telea(true, hole), *guide, filled, true]
        zoom = -(-_SMALLEST_CELL // len(true))
        rows.append([repeat(cell, "h w c -> (h y) (w x) c", y=zoom, x=zoom) for cell in cells])
    titles = ["hole", "Telea", *["edges and lines"] * bool(model.restorer), "ours", "truth"]
    return contact_sheet(rows, titles, captions)
