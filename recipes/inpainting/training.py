"""The networks and optimisers of a LaMa or ZITS run, from their config to their devices."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.model import Model
from recipes.inpainting.networks.discriminator import Discriminator
from recipes.inpainting.networks.perceptual import load_perceptual_loss
from recipes.inpainting.pretrained import Pretrained
from toolkit import Run, set_learning_rate
from toolkit.batch_norm import synchronise_batch_norms
from toolkit.schedules import ramp


def _adam(networks: Mapping[str, nn.Module], weight_decay: float) -> torch.optim.Optimizer:
    """One group for each network. Parameters are named, so that a later stage can find them."""
    groups = [{"params": list(one.named_parameters(role))} for role, one in networks.items()]
    return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)


class Networks:
    """`painter` and `discriminator` are DDP's wrappers once prepared; `model` never is."""

    def __init__(self, config: FtrConfig, pretrained: bool = True) -> None:
        """With `pretrained` off, for timing, the perceptual network has random weights."""
        self.config, losses = config, config.losses
        self._given: list[Pretrained] = []
        self.model = Model.build(config)
        self.painter: nn.Module = self.model.painter
        self.optimizer = _adam(dict(self.painter.named_children()), config.weight_decay)
        self.discriminator: nn.Module | None = None
        self.discriminator_optimizer = self.perceptual = self.average = None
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
        layout: dict[str, Any] = {"device": run.device, "memory_format": run.memory_format}
        self.model.to(run.device, run.memory_format)
        if self.config.average:
            painter = copy.deepcopy(self.model.painter).requires_grad_(False)
            self.average = dataclasses.replace(self.model, painter=painter)
        self.painter, self.optimizer = run.prepare(self.painter, self.optimizer)
        if self.discriminator:
            self.discriminator, self.discriminator_optimizer = run.prepare(
                self.discriminator.to(**layout), self.discriminator_optimizer
            )
        if self.perceptual:
            self.perceptual.to(**layout)
            if self.config.losses.perceptual_batch_statistics:
                synchronise_batch_norms(self.perceptual)
        self._carry_moments()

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
        averages = self.average.painter.named_children() if self.average else ()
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
            schedule = dataclasses.replace(config.schedule, rate=config.discriminator_rate)
            set_learning_rate(self.discriminator_optimizer, schedule(step, length))
        return rate

    def update_average(self, step: int) -> None:
        if self.average:
            self.average.painter.follow(self.model.painter, self.config.average, step)
