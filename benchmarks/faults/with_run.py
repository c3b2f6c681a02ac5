"""A ResNet-18 in a `Run`. With `--fault scale`, two processes get gradients 2% too large."""

from dataclasses import dataclass

import torch
from torchvision.models import resnet18

from toolkit import Run, RunConfig, launch, step_optimizer


@dataclass
class Config(RunConfig):
    fault: str = "none"


def train(config):
    with Run(config) as run:
        samples = [(torch.randn(3, 64, 64), number % 10) for number in range(48)]
        model = resnet18(num_classes=10)
        model, optimizer = run.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        clock = run.resume(model=model, optimizer=optimizer)
        scale = 1.02 if config.fault == "scale" and run.accelerator.num_processes > 1 else 1
        for images, labels in run.batches(samples):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            run.accelerator.backward(scale * loss)
            step_optimizer(optimizer, run.accelerator)
            clock.tick()
            run.log({"loss": loss})
            run.save_if_due()


if __name__ == "__main__":
    launch(train, Config)
