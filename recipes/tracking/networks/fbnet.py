"""FBNet-C (Wu et al., 2019) up to stride 16: S-Tiny's backbone."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

# Each block's group and name in the published checkpoints, its kernel, stride, hidden channels and
# output channels, and its name in timm's fbnetc_100.
_BLOCKS = (
    (0, "xif1_0", 3, 1, 16, 16, "0.0"),
    (1, "xif2_0", 3, 2, 96, 24, "1.0"),
    (1, "xif2_2", 3, 1, 24, 24, "1.1"),
    (2, "xif2_3", 3, 1, 24, 24, "1.2"),
    (2, "xif3_0", 5, 2, 144, 32, "2.0"),
    (2, "xif3_1", 5, 1, 96, 32, "2.1"),
    (2, "xif3_2", 5, 1, 192, 32, "2.2"),
    (3, "xif3_3", 3, 1, 192, 32, "2.3"),
    (3, "xif4_0", 5, 2, 192, 64, "3.0"),
    (3, "xif4_1", 5, 1, 192, 64, "3.1"),
    (3, "xif4_2", 5, 1, 384, 64, "3.2"),
    (3, "xif4_3", 5, 1, 384, 64, "3.3"),
    (3, "xif4_4", 5, 1, 384, 112, "4.0"),
    (3, "xif4_5", 5, 1, 672, 112, "4.1"),
    (3, "xif4_6", 5, 1, 672, 112, "4.2"),
    (3, "xif4_7", 5, 1, 336, 112, "4.3"),
)


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, groups: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
        self.bn = nn.BatchNorm2d(outputs, momentum=0.003)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, kernel: int, stride: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.pw = ConvNorm(inputs, hidden, 1, stride=1, groups=1) if hidden != inputs else None
        self.dw = ConvNorm(hidden, hidden, kernel, stride, groups=hidden)
        self.pwl = ConvNorm(hidden, outputs, 1, stride=1, groups=1)
        self.is_residual = stride == 1 and inputs == outputs
        if self.is_residual:
            nn.init.zeros_(self.pwl.bn.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pwl(self.dw(self.pw(x).relu() if self.pw else x).relu())
        return x + y if self.is_residual else y


class FBNet(nn.Sequential):
    channels = 112

    def __init__(self) -> None:
        groups: list[OrderedDict[str, nn.Module]] = [OrderedDict() for _ in range(4)]
        groups[0].update(xif0_0=ConvNorm(3, 16, 3, stride=2, groups=1), relu=nn.ReLU())
        inputs = 16
        for group, name, kernel, stride, hidden, outputs, _ in _BLOCKS:
            groups[group][name] = InvertedResidual(inputs, kernel, stride, hidden, outputs)
            inputs = outputs
        super().__init__(*map(nn.Sequential, groups))

    def load_timm(self, source: Any) -> None:
        """Load the weights of timm's fbnetc_100.

        Three of its residual blocks have an expansion layer that these lack. They are not loaded,
        and start as the identity.
        """
        _load_unit(self.get_submodule("0.xif0_0"), source.conv_stem, source.bn1)
        for group, name, *_, timm_name in _BLOCKS:
            block: Any = self.get_submodule(f"{group}.{name}")
            if block.pw:
                pretrained = source.blocks.get_submodule(timm_name)
                _load_unit(block.pw, pretrained.conv_pw, pretrained.bn1)
                _load_unit(block.dw, pretrained.conv_dw, pretrained.bn2)
                _load_unit(block.pwl, pretrained.conv_pwl, pretrained.bn3)


def _load_unit(unit: Any, conv: nn.Module, norm: nn.Module) -> None:
    """Load a `ConvNorm` from a convolution that has no bias, and its batch norm."""
    unit.conv.load_state_dict({**conv.state_dict(), "bias": 0 * unit.bn.bias})
    unit.bn.load_state_dict(norm.state_dict())
