"""The losses of the three recipes, under ZITS's names for them.

Each returns its weighted terms by name. The recipes log every term, and minimise their `total`.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.config import FtrConfig
from recipes.inpainting.networks.discriminator import r1_gradient
from recipes.inpainting.networks.perceptual import load_perceptual_loss


class GeneratorLoss(nn.Module):
    """L1, and the adversarial, feature-matching and perceptual terms that the config asks for."""

    def __init__(self, config: FtrConfig, pretrained: bool = True) -> None:
        """Load any perceptual network. Without `pretrained`, for timing, it is left random."""
        super().__init__()
        self.weights, self.perceptual = config.losses, None
        if config.losses.perceptual and config.mode == "train":
            name = self.weights.perceptual_network
            batch_statistics = self.weights.perceptual_batch_statistics
            self.perceptual = load_perceptual_loss(name, batch_statistics, pretrained)

    def forward(
        self, discriminator: nn.Module | None, prediction: Tensor, image: Tensor, mask: Tensor
    ) -> dict[str, Tensor]:
        weights = self.weights
        pixel_weights = weights.known * (1 - mask) + weights.hole * mask
        losses = {"gen_l1": ((prediction - image).abs() * pixel_weights).mean()}
        if discriminator is not None:
            fake_logits, features = discriminator(prediction)
            with torch.no_grad():
                _, targets = discriminator(image)
            losses["gen_adv"] = weights.adversarial * F.softplus(-fake_logits).mean()
            errors = torch.stack(list(map(F.mse_loss, features, targets)))
            losses["gen_fm"] = weights.feature_matching * errors.mean()
        if self.perceptual is not None:
            losses["gen_resnet_pl"] = weights.perceptual * self.perceptual(prediction, image)
        return losses


class DiscriminatorLoss(nn.Module):
    """The non-saturating loss, with the R1 penalty on real images."""

    def __init__(self, config: FtrConfig) -> None:
        super().__init__()
        self.weights = config.losses
        self.r1_gradient = r1_gradient
        """`optimize` replaces it with an equivalent that compiles."""

    def forward(
        self, discriminator: nn.Module, prediction: Tensor, image: Tensor, mask: Tensor
    ) -> dict[str, Tensor]:
        weights = self.weights
        if weights.r1:
            real, gradient = self.r1_gradient(discriminator, image)
        else:
            real, _ = discriminator(image)
        losses = {"dis_real_loss": F.softplus(-real).mean()}
        if weights.r1:
            squared_norms = gradient.to(image.dtype).square().sum((1, 2, 3))
            losses["grad_penalty"] = weights.r1 * squared_norms.mean()
        fake, _ = discriminator(prediction.detach())
        is_fake = F.interpolate(mask, fake.shape[-2:]) if weights.fake_only_in_hole else 1
        errors = is_fake * F.softplus(fake) + (1 - is_fake) * F.softplus(-fake)
        losses["dis_fake_loss"] = errors.mean()
        return losses


def transformer_losses(logits: Tensor, target: Tensor, unknown: Tensor) -> dict[str, Tensor]:
    """Return TSR's cross-entropies, counted in `unknown` but averaged over all pixels."""
    errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none") * unknown
    return {"edge_loss": errors[:, 0].mean(), "line_loss": errors[:, 1].mean()}


def upsampler_losses(large: Tensor, small: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return SSU's cross-entropies, for its doubled maps and for its auxiliary head."""
    return {
        "large_loss": F.binary_cross_entropy_with_logits(large, batch["large"]),
        "small_loss": F.binary_cross_entropy_with_logits(small, batch["small"]),
    }


def total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()
