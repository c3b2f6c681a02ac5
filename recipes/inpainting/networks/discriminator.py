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
        """Return a logit for each patch, and the feature maps that feature matching compares."""
        features = [F.leaky_relu(self.conv1[0](image), NEGATIVE_SLOPE)]
        convs = (self.conv2, self.conv3, self.conv4, self.conv5)
        for conv, norm in zip(convs, (self.bn2, self.bn3, self.bn4, self.bn5), strict=True):
            features.append(F.leaky_relu(norm(conv(features[-1])), NEGATIVE_SLOPE))
        return self.conv6(features[-1]).to(image.dtype), features


def r1_gradient(discriminator: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and their sum's gradient with respect to the image, for R1."""
    image = image.detach().requires_grad_()
    logits, _ = discriminator(image)
    return logits, torch.autograd.grad(logits.sum(), image, create_graph=True)[0]


def functional_r1_gradient(discriminator: nn.Module, image: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `r1_gradient` by `torch.func`, as `create_graph` cannot be compiled."""

    def summed_logits(image: Tensor) -> tuple[Tensor, tuple[Tensor, dict[str, Tensor]]]:
        # `torch.func` forbids writing to outside tensors, so batch norm updates copies.
        buffers = {name: buffer.clone() for name, buffer in discriminator.named_buffers()}
        logits, _ = torch.func.functional_call(discriminator, buffers, (image,))
        return logits.sum(), (logits, buffers)

    gradient, (logits, buffers) = torch.func.grad(summed_logits, has_aux=True)(image)
    for name, buffer in discriminator.named_buffers():
        buffer.copy_(buffers[name].detach())
    return logits, gradient
