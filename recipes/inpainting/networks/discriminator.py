"""The patch discriminator."""

from torch import Tensor, nn
from torch.nn import functional as F

from recipes.inpainting.networks.shapes import DiscriminatorShape


class Discriminator(nn.Module):
    def __init__(self, shape: DiscriminatorShape) -> None:
        super().__init__()
        width = shape.width

        def conv(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
            return nn.Conv2d(inputs, outputs, 4, stride, padding=2)

        self.conv1 = nn.Sequential(conv(3, width, 2), nn.LeakyReLU(0.2))
        self.conv2, self.bn2 = conv(width, 2 * width, 2), nn.BatchNorm2d(2 * width)
        self.conv3, self.bn3 = conv(2 * width, 4 * width, 2), nn.BatchNorm2d(4 * width)
        self.conv4, self.bn4 = conv(4 * width, 8 * width, 2), nn.BatchNorm2d(8 * width)
        self.conv5, self.bn5 = conv(8 * width, 8 * width, 1), nn.BatchNorm2d(8 * width)
        self.conv6 = conv(8 * width, 1, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A logit for each patch, and the five feature maps behind it."""
        features = [self.conv1(image)]
        for conv, norm in (
            (self.conv2, self.bn2),
            (self.conv3, self.bn3),
            (self.conv4, self.bn4),
            (self.conv5, self.bn5),
        ):
            features.append(F.leaky_relu(norm(conv(features[-1])), 0.2))
        return self.conv6(features[-1]), features
