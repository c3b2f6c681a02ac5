"""The terms of the three recipes' losses, weighted, under ZITS's names for them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import Losses


def discriminator_losses(
    discriminator: nn.Module, image: Tensor, prediction: Tensor, mask: Tensor, weights: Losses
) -> dict[str, Tensor]:
    """The non-saturating loss, with the R1 penalty on real images."""
    image = image.detach().requires_grad_(weights.r1 > 0)
    real, _ = discriminator(image)
    losses = {"dis_real_loss": F.softplus(-real).mean()}
    if weights.r1:
        (slope,) = torch.autograd.grad(real.sum(), image, create_graph=True)
        losses["grad_penalty"] = weights.r1 * slope.square().sum((1, 2, 3)).mean()
    fake, _ = discriminator(prediction.detach())
    is_fake = F.interpolate(mask, fake.shape[-2:]) if weights.fake_only_in_hole else 1
    losses["dis_fake_loss"] = (
        is_fake * F.softplus(fake) + (1 - is_fake) * F.softplus(-fake)
    ).mean()
    return losses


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
