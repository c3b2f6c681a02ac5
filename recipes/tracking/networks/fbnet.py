"""FBNet-C (Wu et al., 2019) up to stride 16: S-Tiny's backbone."""

from collections import OrderedDict

from torch import Tensor, nn

# For each group of the checkpoints: name, kernel, stride, hidden channels, output channels, and
# the block's number in timm's fbnetc_100.
_GROUPS = (
    (("xif1_0", 3, 1, 16, 16, "0.0"),),
    (("xif2_0", 3, 2, 96, 24, "1.0"), ("xif2_2", 3, 1, 24, 24, "1.1")),
    (
        ("xif2_3", 3, 1, 24, 24, "1.2"),
        ("xif3_0", 5, 2, 144, 32, "2.0"),
        ("xif3_1", 5, 1, 96, 32, "2.1"),
        ("xif3_2", 5, 1, 192, 32, "2.2"),
    ),
    (
        ("xif3_3", 3, 1, 192, 32, "2.3"),
        ("xif4_0", 5, 2, 192, 64, "3.0"),
        ("xif4_1", 5, 1, 192, 64, "3.1"),
        ("xif4_2", 5, 1, 384, 64, "3.2"),
        ("xif4_3", 5, 1, 384, 64, "3.3"),
        ("xif4_4", 5, 1, 384, 112, "4.0"),
        ("xif4_5", 5, 1, 672, 112, "4.1"),
        ("xif4_6", 5, 1, 672, 112, "4.2"),
        ("xif4_7", 5, 1, 336, 112, "4.3"),
    ),
)


class _Unit(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
        self.bn = nn.BatchNorm2d(outputs, momentum=0.003)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))

    def copy(self, conv: nn.Module, norm: nn.Module) -> None:
        """Take over a convolution that has no bias, and its batch norm."""
        self.conv.load_state_dict({**conv.state_dict(), "bias": 0 * self.bn.bias})
        self.bn.load_state_dict(norm.state_dict())


class _Block(nn.Module):
    def __init__(self, inputs: int, kernel: int, stride: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.pw = _Unit(inputs, hidden, 1) if hidden != inputs else None
        self.dw = _Unit(hidden, hidden, kernel, stride, groups=hidden)
        self.pwl = _Unit(hidden, outputs, 1)
        self.is_residual = stride == 1 and inputs == outputs
        if self.is_residual:
            nn.init.zeros_(self.pwl.bn.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = self.pwl(self.dw(self.pw(x).relu() if self.pw else x).relu())
        return x + y if self.is_residual else y


class FBNet(nn.Sequential):
    channels = 112

    def __init__(self) -> None:
        groups: list[OrderedDict[str, nn.Module]] = [OrderedDict() for _ in _GROUPS]
        groups[0].update(xif0_0=_Unit(3, 16, 3, stride=2), relu=nn.ReLU())
        inputs = 16
        for group, rows in zip(groups, _GROUPS, strict=True):
            for name, kernel, stride, hidden, outputs, _ in rows:
                group[name], inputs = _Block(inputs, kernel, stride, hidden, outputs), outputs
        super().__init__(*map(nn.Sequential, groups))

    def copy(self, source: nn.Module) -> None:
        """Take over timm's fbnetc_100.

        Three of its residual blocks have a layer that ours lack, so ours start as the identity.
        """
        pairs = {"0.xif0_0": ("conv_stem", "bn1")}
        for number, rows in enumerate(_GROUPS):
            for name, *_, theirs in rows:
                if self.get_submodule(f"{number}.{name}").pw:
                    for index, unit in enumerate(("pw", "dw", "pwl"), start=1):
                        layers = (f"blocks.{theirs}.conv_{unit}", f"blocks.{theirs}.bn{index}")
                        pairs[f"{number}.{name}.{unit}"] = layers
        for name, module in self.named_modules():
            if isinstance(module, _Unit) and name in pairs:
                module.copy(*map(source.get_submodule, pairs[name]))
