"""Train TSR, ZITS's transformer that continues edges and lines into a hole.

accelerate launch recipes/tsr.py --data photos/ -c zits
"""

import recipes.quick_help  # noqa: F401

import dataclasses
import math
import sys

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from recipes.inpainting import zits
from recipes.inpainting.config import TsrConfig as Config
from recipes.inpainting.data import Data, Lines
from recipes.inpainting.losses import sketch_losses, total
from recipes.inpainting.model import to_uint8
from recipes.inpainting.networks.transformer import StructureTransformer
from recipes.inpainting.networks.wireframe import WireframeDetector
from recipes.inpainting.pretrained import open_detector
from recipes.inpainting.samples import TransformerSamples, TransformerValidationSamples, to_floats
from recipes.inpainting.scores import count_matches, match_scores
from recipes.inpainting.sketches import show_sketch
from recipes.inpainting.stages import open_init
from recipes.inpainting.structure import transformer_inputs
from recipes.inpainting.tuning import tune_transformer
from toolkit import (
    Evaluation,
    Run,
    evaluating,
    exit_on_user_error,
    launch,
    mean_losses,
    micro_batches,
    set_learning_rate,
    step_optimizer,
)
from toolkit.data import contact_sheet, evaluation_loader

__all__ = ["Config", "train"]


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)


def update(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch: dict[str, Tensor],
    accelerator: Accelerator,
) -> dict[str, Tensor]:
    parts = []
    for part in micro_batches(batch, accelerator, model):
        logits = model(part["image"], part["mask"], part["sketch"], part["unknown"])
        parts.append(sketch_losses(logits, part["true_sketch"], part["unknown"]))
        accelerator.backward(total(parts[-1]))
    step_optimizer(optimizer, accelerator, clip_norm=1.0)
    return mean_losses(parts)


def evaluate(
    model: nn.Module, data: Data, lines: Lines, detector: WireframeDetector | None, run: Run[Config]
) -> Evaluation:
    """Precision, recall and F1 inside the holes, after one pass of the transformer."""
    size = run.config.transformer.size
    sigma = run.config.sketches.sigma_at(size)
    samples = TransformerValidationSamples(run.config, data.validation_holes, lines)
    records: dict[int, dict] = {}
    for indices, batch in evaluation_loader(
        data.validation, samples, batch_size=4, workers=run.workers
    ):
        rgbs, holes, trues = (batch[key].numpy() for key in ("image", "mask", "true_sketch"))
        inputs = transformer_inputs(rgbs, holes, size, sigma, detector)
        image, mask, given = (inputs[key].to(run.device) for key in ("image", "mask", "sketch"))
        with evaluating(model) as transformer:
            chances = transformer(image, mask, given, mask).sigmoid()
        completed = to_uint8(torch.where(mask > 0, chances, given))
        if not records:
            rows = [
                [rgb, *(show_sketch(sketch, hole) for sketch in sketches)]
                for rgb, hole, *sketches in zip(
                    rgbs, holes, to_uint8(given), completed, trues, strict=True
                )
            ]
            run.log_image("sketches", contact_sheet(rows, ["photo", "given", "completed", "true"]))
        for index, hole, sketch, true in zip(indices, holes, completed, trues, strict=True):
            counts = count_matches("edge", sketch[hole, 0], true[hole, 0])
            counts |= count_matches("line", sketch[hole, 1], true[hole, 1])
            records[index] = {"name": data.validation.names[index], **counts}
    evaluation = Evaluation.gather(records)
    means = match_scores("edge", evaluation.means) | match_scores("line", evaluation.means)
    f1 = (means["edge_f1"] + means["line_f1"]) / 2
    return Evaluation(
        evaluation.tasks, {"f1": f1, **means, "num_tasks_evaled": len(evaluation.tasks)}
    )


def train(config: Config) -> None:
    data, detector = Data(config), open_detector(config.sketches.detector)
    config, given = open_init(config, "transformer")
    steps = config.steps or math.ceil(config.epochs * len(data.training) / config.batch_size)

    with Run(dataclasses.replace(config, steps=steps), data=data.fingerprints, best="f1") as run:
        model = StructureTransformer(config.transformer)
        if given:
            given.load_into(model)
        model, optimizer = run.prepare(
            tune_transformer(model, run.performance), build_optimizer(model)
        )
        run.start_at(config.init_step)
        clock = run.resume(transformer=model, optimizer=optimizer)

        true_lines = data.detected_lines(data.validation, detector, run.device)
        lines = true_lines if run.finished else data.training_lines(detector, run.device)
        detector = detector and detector.to(run.device)
        first_phase = round(config.mask_predict_from * run.schedule_steps)
        samples = TransformerSamples(config, data.training_holes, lines, first_phase)
        step, layout = run.performance.graph(update, optimizer), run.performance.memory_format
        for batch in run.batches(data.samples, samples):
            rate = config.schedule(clock.step, first_phase or run.schedule_steps)
            set_learning_rate(optimizer, rate)
            losses = step(model, optimizer, to_floats(batch, layout), run.accelerator)
            clock.tick()
            run.log(losses, lr=rate)
            if run.validation_due:
                run.report("val", evaluate(model, data, true_lines, detector, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluate(model, data, true_lines, detector, run))


if __name__ == "__main__":
    with exit_on_user_error():
        launch(train, Config, zits.tsr_flags(sys.argv[1:]))
