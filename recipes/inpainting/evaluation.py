"""Validating and testing an inpainter, with the pictures to go with the figures."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from tabulate import tabulate

from recipes.inpainting import scores
from recipes.inpainting.config import FtrConfig
from recipes.inpainting.data import Data
from recipes.inpainting.learned_scores import LearnedScores
from recipes.inpainting.model import Model
from recipes.inpainting.samples import ValidationSamples
from recipes.inpainting.sketches import show_sketch
from toolkit import Evaluation, Run, logger
from toolkit.data import contact_sheet, evaluation_loader, evaluation_sample

_BATCH_SIZE = 4
_SHOWN = 4
_HEADLINE = ("psnr", "ssim", "hole_l1")
Scorer = Callable[[np.ndarray, np.ndarray, np.ndarray], dict[str, float]]


class Judge:
    """Scores a model on the validation photos, squashed to `val_size`, under fixed holes."""

    def __init__(self, data: Data, run: Run[FtrConfig]) -> None:
        self._run, self._photos = run, data.validation
        self._samples = ValidationSamples(run.config.val_size, data.validation_holes)
        self._learned = LearnedScores(run.config.scores, run.device)
        self.picture: Path | None = None
        """The latest contact sheet."""

    def validate(self, model: Model) -> Evaluation:
        evaluation = self._evaluate(model, scores.score)
        self._show("val", model, evaluation.tasks[:_SHOWN])
        return evaluation

    def test(self, model: Model) -> Evaluation:
        """Also scores Telea's method, splits by hole size, and shows the best and worst cases."""
        evaluation = self._evaluate(model, self._test_scores)
        tasks = evaluation.tasks
        evaluation.means |= self._learned.finish(len(tasks))
        keys = [prefix + key for prefix in ("", "telea_") for key in _HEADLINE]
        rows = []
        for band, members in [*scores.by_hole_size(tasks), ("all", tasks)]:
            means = {key: fmean(task[key] for task in members) for key in keys}
            rows.append({"hole %": band, "photos": len(members), **means})
            if band != "all":
                evaluation.means |= {f"hole_{band}/{key}": value for key, value in means.items()}
        logger.info(tabulate(rows, headers="keys", floatfmt=["", "", *[".2f", ".3f", ".4f"] * 2]))
        ranked = sorted(tasks, key=lambda task: -task["psnr"])
        self._show("test", model, ranked[:_SHOWN] + ranked[_SHOWN:][-_SHOWN:])
        return evaluation

    def _test_scores(
        self, true: np.ndarray, filled: np.ndarray, hole: np.ndarray
    ) -> dict[str, float]:
        baseline = scores.score(true, scores.telea(true, hole), hole)
        return {
            **scores.score(true, filled, hole),
            **(scores.zits_scores(true, filled) if "zits" in self._run.config.scores else {}),
            **self._learned.add(true, filled),
            **{f"telea_{key}": value for key, value in baseline.items()},
        }

    def _evaluate(self, model: Model, scorer: Scorer) -> Evaluation:
        records = {}
        for indices, batch in evaluation_loader(
            self._photos, self._samples, batch_size=_BATCH_SIZE, workers=self._run.workers
        ):
            trues, holes = batch["image"].numpy(), batch["mask"].numpy()
            filled, _ = model.fill(trues, holes)
            for index, true, result, hole in zip(indices, trues, filled, holes, strict=True):
                name = self._photos.names[index]
                records[index] = {"name": name, **scorer(true, result, hole), "hole": hole.mean()}
        evaluation = Evaluation.gather(records)
        del evaluation.means["hole"]
        return evaluation

    def _show(self, name: str, model: Model, tasks: Sequence[dict]) -> None:
        if not self._run.accelerator.is_main_process:
            return
        rows = []
        for task in tasks:
            sample = evaluation_sample(
                self._photos, self._samples, self._photos.names.index(task["name"])
            )
            true, hole = sample["image"], sample["mask"]
            (filled,), sketches = model.fill(true[None], hole[None])
            guide = [] if sketches is None else [show_sketch(sketches[0], hole)]
            rows.append([np.where(hole[..., None], 255, true), *guide, filled, true])
        titles = ["before", *["edges and lines"] * bool(model.structure), "after", "original"]
        captions = [f"{task['name']}: {task['psnr']:.1f} dB" for task in tasks]
        self.picture = self._run.log_image(name, contact_sheet(rows, titles, captions))
