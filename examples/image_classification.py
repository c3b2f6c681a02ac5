"""Fine-tune a timm classifier with Mixup (Zhang et al., 2018).

accelerate launch examples/image_classification.py                  # crops of built-in photos
accelerate launch examples/image_classification.py --data photos/   # photos/CLASS/*.jpg
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import timm
import torch
from PIL import Image
from timm.data import Mixup, create_transform, resolve_model_data_config
from torch import Tensor, nn
from torch.utils.data import default_collate

import toolkit
from toolkit import Draw, Evaluation, Run, RunConfig, Schedule, UserError, require
from toolkit.data import Photo, Photos, built_in_photos, open_photos


@dataclass
class Config(RunConfig):
    """Fine-tune an image classifier on a folder that has a sub-folder for each class."""

    recipe = "image_classification"
    steps: int = 200
    batch_size: int = 32
    validate_every: int = 50
    model: str = "resnet18.a1_in1k"
    """Any of timm's."""
    pretrained: bool = True
    """Download its weights."""
    size: int = 128
    """The side of a crop, in pixels."""
    mixup: float = 0.2
    """Mixup's alpha. 0 turns it off."""
    schedule: Schedule = field(default_factory=lambda: Schedule(1e-3, warmup=10, decay="cosine"))

    def check(self) -> None:
        super().check()
        require(timm.is_model(self.model), f"timm has no model {self.model}")


def open_data(config: Config) -> tuple[Photos, Photos]:
    if not config.data:  # Each photo is a class: train on random crops, and score the centre.
        return built_in_photos(), built_in_photos()
    photos = open_photos(config.data, config.cache)
    require(all("/" in name for name in photos.names), f"{config.data} needs a folder per class")
    if config.val_data:
        return photos, open_photos(config.val_data, config.cache)
    return photos.hold_out(0.1)


def class_of(name: str) -> str:
    return name.partition("/")[0]


def labelled(transform: Any, classes: list[str], photo: Photo, _: Draw) -> tuple[Tensor, int]:
    """timm draws from the global generators, which the loader seeds for each sample."""
    return transform(Image.fromarray(photo.rgb())), classes.index(class_of(photo.name))


def mix(mixup: Mixup, samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    require(len(samples) % 2 == 0, "Mixup pairs images, so each process needs an even batch")
    return mixup(*default_collate(samples))


def evaluate(model: nn.Module, photos: Photos, transform: Any, run: Run) -> Evaluation:
    records = {}
    with toolkit.evaluating(model) as network:
        for indices, (images, labels) in run.evaluation_batches(photos, transform, batch_size=8):
            hits = (network(images).argmax(1) == labels).float()
            records |= {i: {"accuracy": hit} for i, hit in zip(indices, hits, strict=True)}
    return Evaluation.gather(records)


def train(config: Config) -> None:
    training, validation = open_data(config)
    classes = sorted(set(map(class_of, training.names + validation.names)))
    data = {"data": training.fingerprint, "val_data": validation.fingerprint}
    with Run(config, data=data, best="accuracy") as run:
        try:
            model = timm.create_model(config.model, config.pretrained, num_classes=len(classes))
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot load {config.model}: {error}") from None
        run.load_init(model=model)
        inputs = resolve_model_data_config(model) | {"input_size": config.size}
        augment = partial(labelled, create_transform(**inputs, is_training=True), classes)
        centre = partial(labelled, create_transform(**inputs), classes)
        mixup = Mixup(config.mixup, prob=float(config.mixup > 0), num_classes=len(classes))

        model = run.performance.place(model)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        clock = run.resume(model=model, optimizer=optimizer)
        for batch in run.batches(training, augment, partial(mix, mixup)):
            toolkit.set_learning_rate(optimizer, config.schedule(clock.step, run.schedule_steps))
            losses = []
            for images, targets in toolkit.micro_batches(batch, run.accelerator, model):
                losses.append({"loss": nn.functional.cross_entropy(model(images), targets)})
                run.accelerator.backward(losses[-1]["loss"])
            toolkit.step_optimizer(optimizer, run.accelerator)
            clock.tick()
            run.log(toolkit.mean_losses(losses))
            if run.validation_due:
                run.report("val", evaluate(model, validation, centre, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluate(model, validation, centre, run))


if __name__ == "__main__":
    toolkit.launch(train, Config)
