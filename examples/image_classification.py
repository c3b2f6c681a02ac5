"""Fine-tune a timm classifier with Mixup (Zhang et al., 2018).

accelerate launch examples/image_classification.py                  # tiles of built-in photos
accelerate launch examples/image_classification.py --data photos/   # photos/CLASS/*.jpg
"""

import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from timm.data import Mixup, create_transform, resolve_model_data_config
from torch import Tensor, nn
from torch.utils.data import default_collate

import toolkit
from toolkit import Draw, Evaluation, Run, RunConfig, Schedule, UserError, files, logger, require
from toolkit.data import (
    Part,
    Photo,
    Photos,
    built_in_photos,
    open_photo_parts,
    part_of,
    photos_in_memory,
    read_rgb,
)


@dataclass
class Config(RunConfig):
    """Fine-tune an image classifier on a folder that has a sub-folder for each class."""

    recipe = "image_classification"
    may_change = ("image",)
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
    image: str | None = None
    """A new image to classify at the end. By default one of the test photos."""
    schedule: Schedule = field(default_factory=lambda: Schedule(1e-3, warmup=10, decay="cosine"))

    def check(self) -> None:
        super().check()
        require(timm.is_model(self.model), f"timm has no model {self.model}")


def built_in_tiles() -> Iterator[Photo]:
    """Make each built-in photo a class, with a 4×4 grid of its tiles as the samples."""
    photos = built_in_photos()
    for index, name in enumerate(photos.names):
        pixels = Image.fromarray(photos[index].rgb()).resize((512, 512))
        for x, y in itertools.product(range(0, 512, 128), repeat=2):
            pixels.crop((x, y, x + 128, y + 128)).save(content := io.BytesIO(), "BMP")
            yield Photo(f"{name}/{x}-{y}", content.getvalue())


def open_parts(cache: Path, source: str, wanted: Sequence[Part]) -> Iterator[tuple[Part, Photos]]:
    if not source:
        yield "train", photos_in_memory(list(built_in_tiles()))
        return
    for part, photos in open_photo_parts(source, wanted, cache):
        # A split's own folder is no class, and many a test split comes without labels.
        folders = {name.rpartition("/")[0] for name in photos.names}
        if "" not in folders and (part == "train" or all("/" in folder for folder in folders)):
            yield part, photos
        else:
            require(part == "test" and wanted[0] == "train", f"{source} needs a folder per class")


def class_of(name: str) -> str:
    """Return the class of `CLASS/photo.jpg`, which may be inside a split's folder."""
    first, second, *rest = name.split("/")
    return second if rest and part_of(first) else first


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
    data = toolkit.split_data(config, partial(open_parts, config.cache), share=0.1)
    (training,), (validation,), (test,) = data.training, data.validation, data.test
    # Labels are numbered by the training data, even in a test that has only some of the classes.
    ((_, everything),) = open_parts(config.cache, config.data or "", ["train"])
    classes = sorted(set(map(class_of, everything.names)))
    unknown = {*map(class_of, validation.names + test.names)} - {*classes}
    require(not unknown, f"--data has no photos of the classes {', '.join(sorted(unknown))}")
    image = read_rgb(files.user_path(config.image)) if config.image else None
    with Run(config, data=data.fingerprints, best="accuracy") as run:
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
        run.performance.compile_regions(model, type(model))
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters()))
        clock = run.resume(model=model, optimizer=optimizer)
        data.record_training(run)
        if config.mode == "train" and toolkit.is_main_process():
            files.write_json(run.folder / "classes.json", classes)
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
            data.record_test(run, evaluate(model, test, centre, run))

        with toolkit.evaluating(model) as network:
            pixels = Image.fromarray(test[0].rgb() if image is None else image)
            logits = network(create_transform(**inputs)(pixels)[None].to(run.device))
        probability, label = logits[0].softmax(0).max(0)
        name = config.image or test.names[0]
        logger.info(f"{name}: {classes[label]}, with probability {probability:.2f}")


if __name__ == "__main__":
    toolkit.launch(train, Config)
