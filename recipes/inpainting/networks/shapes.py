"""The networks' sizes. The defaults are a toy's; the presets hold the papers'."""

from dataclasses import dataclass
from typing import Literal

from toolkit import require
from toolkit.config import check_at_least


@dataclass
class GeneratorShape:
    width: int = 8
    """Channels after the first convolution; the blocks have eight times as many."""
    blocks: int = 2
    """Residual blocks of Fourier convolutions."""
    layout: Literal["zits", "lama"] = "zits"
    """ZITS's variant of the network, or big-lama's. They differ in padding, biases and output."""
    blend: bool = False
    """Mix three smooth fills rather than paint. Not in the papers; paints no texture."""
    factory: str | None = None
    """`module:name` of your own generator class, which is called with these settings."""

    def check(self) -> None:
        check_at_least(1, self, "width", "blocks")


@dataclass
class DiscriminatorShape:
    width: int = 8
    """Channels after the first convolution."""

    def check(self) -> None:
        check_at_least(1, self, "width")


@dataclass
class EncoderShape:
    blocks: int = 1
    """Dilated residual blocks."""
    distances: int = 128
    """Rows of the masking positional encoding's table. 0 turns the encoding off."""
    rezero: bool = True
    """Whether that encoding, like the features, enters through a weight that starts at 0."""

    def check(self) -> None:
        check_at_least(0, self, "blocks", "distances")


@dataclass
class TransformerShape:
    size: int = 64
    """The side of the edge and line maps that it completes."""
    width: int = 48
    """Channels of a token."""
    layers: int = 2
    """Blocks, in turn axial and global."""
    heads: int = 4
    """Attention heads."""

    def check(self) -> None:
        check_at_least(1, self, "layers", "heads")
        require(self.size >= 16 and self.size % 8 == 0, "size must be a multiple of 8, from 16 up")
        require(
            self.width > 0 and self.width % self.heads == self.width % 4 == 0,
            "width must be a multiple of 4 and of the heads",
        )


@dataclass
class UpsamplerShape:
    width: int = 8
    """Channels of its convolutions."""

    def check(self) -> None:
        check_at_least(2, self, "width")
