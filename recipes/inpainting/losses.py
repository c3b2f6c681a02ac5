"""The terms of the three recipes' losses, weighted, under ZITS's names for them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import Losses
from recipes.inpainting.networks.discriminator import Discriminator


def discriminator_losses(
    discriminator: nn.Module, image: Tensor, prediction: Tensor, mask: Tensor, weights: Losses
) -> dict[str, Tensor]:
    """The non-saturating loss, with the R1 penalty on real images."""
    real, slope = (
        _logits_and_slope(discriminator, image) if weights.r1 else (discriminator(image)[0], None)
    )
    losses = {"dis_real_loss": F.softplus(-real).mean()}
    if slope is not None:
        losses["grad_penalty"] = weights.r1 * slope.to(image.dtype).square().sum((1, 2, 3)).mean()
    fake, _ = discriminator(prediction.detach())
    is_fake = F.interpolate(mask, fake.shape[-2:]) if weights.fake_only_in_hole else 1
    losses["dis_fake_loss"] = (
        is_fake * F.softplus(fake) + (1 - is_fake) * F.softplus(-fake)
    ).mean()
    return losses


def _logits_and_slope(discriminator: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    # Under DDP's wrapper, autograd takes the slope through the other processes' batch statistics.
    if isinstance(discriminator, Discriminator) and discriminator.widened:
        return discriminator.logits_and_slope(image)
    image = image.detach().requires_grad_()
    logits, _ = discriminator(image)
    return logits, torch.autograd.grad(logits.sum(), image, create_graph=True)[0]


def generator_losses(
    discriminator: nn.Module | None,
    perceptual: Callable[[Tensor, Tensor], Tensor] | None,
    image: Tensor,
    prediction: Tensor,
    mask: Tensor,
    weights: Losses,
) -> dict[str, Tensor]:
    pixel_weights = weights.known * (1 - mask) + weights.hole * mask
    losses = {"gen_l1": ((prediction - image).abs() * pixel_weights).mean()}
    if discriminator is not None:
        fake, features = discriminator(prediction)
        with torch.no_grad():
            _, targets = discriminator(image)
        losses["gen_adv"] = weights.adversarial * F.softplus(-fake).mean()
        errors = torch.stack(list(map(F.mse_loss, features, targets)))
        losses["gen_fm"] = weights.feature_matching * errors.mean()
    if perceptual is not None:
        losses["gen_resnet_pl"] = weights.perceptual * perceptual(prediction, image)
    return losses


def sketch_losses(logits: Tensor, sketch: Tensor, unknown: Tensor) -> dict[str, Tensor]:
    """TSR's cross-entropies: counted where the sketch was hidden, but averaged over all pixels."""
    errors = F.binary_cross_entropy_with_logits(logits, sketch, reduction="none") * unknown
    return {"edge_loss": errors[:, 0].mean(), "line_loss": errors[:, 1].mean()}


def total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()
