"""The networks and optimisers of a LaMa or ZITS run, from their config to their devices."""

import copy
import dataclasses
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.guidance import with_guidance
from recipes.inpainting.losses import discriminator_losses, generator_losses
from recipes.inpainting.model import Model
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.networks.perceptual import load_perceptual_loss
from recipes.inpainting.pretrained import Pretrained
from recipes.inpainting.samples import predicted_count, to_floats
from recipes.inpainting.tuning import for_training, tune_painter, tune_sampling, widen
from toolkit import Run, ramp, set_learning_rate
from toolkit.distributed import synchronise_batch_norms


def _adam(networks: Mapping[str, nn.Module], weight_decay: float) -> torch.optim.Optimizer:
    """One group for each network. Parameters are named, so that a later stage can find them."""
    groups = [{"params": list(one.named_parameters(role))} for role, one in networks.items()]
    return torch.optim.AdamW(groups, weight_decay=weight_decay)


class Networks:
    """`painter` and `discriminator` are DDP's wrappers once prepared; `model` never is."""

    def __init__(self, config: FtrConfig, pretrained: bool = True) -> None:
        """With `pretrained` off, for timing, the perceptual network has random weights."""
        self.config, losses = config, config.losses
        self._given: list[Pretrained] = []
        self.discriminator_losses = discriminator_losses
        self.generator_losses = generator_losses
        self.model = Model.build(config)
        self.painter: nn.Module = self.model.painter
        self.optimizer = _adam(dict(self.painter.named_children()), config.weight_decay)
        self.discriminator: nn.Module | None = None
        self.discriminator_optimizer: torch.optim.Optimizer | None = None
        self.perceptual: nn.Module | None = None
        self.average: Model | None = None
        if losses.need_discriminator and config.mode == "train":
            self.discriminator = Discriminator(config.discriminator)
            self.discriminator_optimizer = _adam(
                {"discriminator": self.discriminator}, config.discriminator_weight_decay
            )
        if losses.perceptual and config.mode == "train":
            self.perceptual = load_perceptual_loss(
                losses.perceptual_network, losses.perceptual_batch_statistics, pretrained
            )

    def load(self, given: Mapping[str, Pretrained]) -> None:
        """Take on these weights, and any Adam state that comes with them."""
        self.model.load(given)
        if self.discriminator and "discriminator" in given:
            given["discriminator"].load_into(self.discriminator)
        self._given += given.values()

    def prepare(self, run: Run) -> None:
        tuning = for_training(run.performance, self.config.generator)
        self.model.place(tuning)
        if self.config.average:
            painter = copy.deepcopy(self.model.painter).requires_grad_(False)
            self.average = dataclasses.replace(self.model, painter=painter)
        self.painter, self.optimizer = run.prepare(self.painter, self.optimizer)
        if self.discriminator:
            self.discriminator, self.discriminator_optimizer = run.prepare(
                tuning.place(self.discriminator), self.discriminator_optimizer
            )
        if self.perceptual:
            run.performance.place(self.perceptual)
            if self.config.losses.perceptual_batch_statistics:
                synchronise_batch_norms(self.perceptual)
        self._carry_moments()
        self._tune(run)

    def _tune(self, run: Run) -> None:
        config, accelerator, painter = self.config, run.accelerator, self.model.painter
        for network in filter(None, (self.painter, self.discriminator)):
            # `update` casts for itself, and Accelerate's wrapper would copy each feature to fp32.
            accelerator.unwrap_model(network, keep_fp32_wrapper=False)
        tuning, structure = run.performance, self.model.structure
        for network in filter(None, (painter, self.discriminator, structure)):
            widen(network, tuning)
        if structure:
            tune_sampling(structure.transformer, tuning)
        if config.has_fixed_size:
            tune_painter(painter, min(config.crop or config.size, config.size), tuning)
            self.generator_losses = tuning.compile(generator_losses)
        # Under DDP's wrapper R1's slope is autograd's, whose derivative does not compile.
        if config.has_fixed_size and accelerator.num_processes == 1:
            self.discriminator_losses = tuning.compile(discriminator_losses)

    def _carry_moments(self) -> None:
        """Last, since fused Adam needs them on their parameters' device and in their layout."""
        for network in self._given:
            is_discriminator = network.role == "discriminator"
            optimizer = self.discriminator_optimizer if is_discriminator else self.optimizer
            if optimizer and network.moments:
                network.carry_moments(optimizer)
        self._given.clear()

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        averages = list(self.average.painter.named_children()) if self.average else []
        return {
            **self.model.parts(),
            **{f"{role}_average": network for role, network in averages},
            "discriminator": self.discriminator,
            "optimizer": self.optimizer,
            "discriminator_optimizer": self.discriminator_optimizer,
        }

    @property
    def in_use(self) -> Model:
        return self.average or self.model

    def set_learning_rates(self, step: int, length: int) -> float:
        """Returns the generator's."""
        config = self.config
        rate = config.schedule(step, length)
        encoder_rates = [] if config.lama else [rate * ramp(step, 0, config.encoder_warmup)]
        set_learning_rate(self.optimizer, rate, *encoder_rates)
        if self.discriminator_optimizer:
            schedule = dataclasses.replace(config.schedule, lr=config.discriminator_rate)
            set_learning_rate(self.discriminator_optimizer, schedule(step, length))
        return rate

    def complete(self, batch: Mapping[str, Tensor], run: Run) -> dict[str, Tensor]:
        """A loader's batch as `update` takes it: floats and, for ZITS, their guidance."""
        step, tuning = run.clock.step, for_training(run.performance, self.config.generator)
        floats = to_floats(batch, tuning.memory_format)
        if not self.model.structure:
            return floats
        # They lead the global batch, and so they lead this process's share of it.
        predicted = bisect_left(run.offsets, predicted_count(self.config, step))
        return with_guidance(floats, predicted, self.model.structure, self.config, step, tuning)

    def update_average(self, step: int) -> None:
        if self.average:
            self.average.painter.follow(self.model.painter, self.config.average, step)
