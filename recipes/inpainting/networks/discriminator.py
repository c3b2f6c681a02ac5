"""The patch discriminator."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.shapes import DiscriminatorShape

NEGATIVE_SLOPE = 0.2


class Discriminator(nn.Module):
    def __init__(self, shape: DiscriminatorShape) -> None:
        super().__init__()
        width = shape.width

        def conv(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 4, stride, padding=2)

        self.conv1 = nn.ModuleList([conv(3, width, 2)])
        self.conv2, self.bn2 = conv(width, 2 * width, 2), nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = conv(2 * width, 4 * width, 2), nn.BatchNorm2d(4 * width)
        self.conv4, self.bn4 = conv(4 * width, 8 * width, 2), nn.BatchNorm2d(8 * width)
        self.conv5, self.bn5 = conv(8 * width, 8 * width, 1), nn.BatchNorm2d(8 * width)
        self.conv6 = conv(8 * width, 1, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A logit for each patch, and the feature maps that feature matching compares."""
        features = [F.leaky_relu(self.conv1[0](image), NEGATIVE_SLOPE)]
        for conv, norm in self.blocks():
            features.append(F.leaky_relu(norm(conv(features[-1])), NEGATIVE_SLOPE))
        return self.conv6(features[-1]).to(image.dtype), features

    def blocks(self) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
        convs = (self.conv2, self.conv3, self.conv4, self.conv5)
        return list(zip(convs, (self.bn2, self.bn3, self.bn4, self.bn5), strict=True))


def logits_and_gradient(discriminator: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the gradient of their sum with respect to the image, which R1 penalises."""
    image = image.detach().requires_grad_()
    logits, _ = discriminator(image)
    return logits, torch.autograd.grad(logits.sum(), image, create_graph=True)[0]
