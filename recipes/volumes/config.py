"""The settings of the segmentation recipe. The defaults are the `demo` preset."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Literal

from recipes.volumes.compat.settings import translate_original_keys
from toolkit import RunConfig, Schedule, require
from toolkit.config import check_at_least, check_fractions

MAX_WINDOW_VOXELS = 256**3


@dataclass
class ModelConfig:
    """The architecture: encoder, token pruning, token completion and decoder."""

    window: tuple[int, int, int] = (32, 32, 32)
    """The network's input in voxels, along the right, anterior and superior axes."""
    width: int = 48
    """The channels per token."""
    depth: int = 4
    """The number of transformer blocks in the encoder."""
    heads: int = 4
    drop_path: float = 0.0
    """The stochastic depth rate of the last block. It rises linearly from 0 at the first."""
    prune_ratio: float = 0.5
    """The share of the remaining tokens that each stage removes. 0 is the dense UNETR baseline."""
    prune_after: tuple[int, ...] = (0, 1, 2)
    """The blocks, counted from 0, that a pruning stage follows."""
    temperature: float = 1.0
    """The temperature of the straight-through softmax that trains the score networks."""
    gumbel_noise: bool = True
    """Perturb the scores in training, so that every token is sometimes kept."""
    share_scorer: bool = False
    """Use one score network for all stages."""
    completion_width: int = 48
    """The channels per token in the completion network, which restores the full token grid."""
    completion_depth: int = 1
    completion_heads: int = 4
    decoder: Literal["patch4", "patch8", "patch8_pooled", "patch16"] = "patch8"
    """The decoder, which also sets the patch size. `patch8_pooled` adds a level at half the token
    grid's size. So does `patch4`, which is not in the paper and has none at full resolution."""
    features: int = 8
    """The channels of the decoder's finest level."""

    def check(self) -> None:
        check_at_least(1, self, "width", "depth", "heads", "features", "completion_heads")
        check_at_least(0, self, "completion_depth")
        for name in ("prune_ratio", "drop_path"):
            value = getattr(self, name)
            require(0 <= value < 1, f"{name} must be at least 0 and below 1, not {value}")
        require(self.width % self.heads == 0, f"width must be a multiple of heads ({self.heads})")
        coarsest = 8 if self.decoder in ("patch4", "patch8") else 16
        require(
            all(side > 0 and side % coarsest == 0 for side in self.window),
            f"window {list(self.window)} must be multiples of {coarsest} for this decoder",
        )
        require(
            math.prod(self.window) <= MAX_WINDOW_VOXELS,
            f"window {list(self.window)} is over the limit of 256³ voxels",
        )
        require(
            not self.pools_tokens or max(self.window) > coarsest,
            f"window must be larger than {coarsest}³ for decoder {self.decoder}",
        )
        if self.is_sparse:
            self._check_pruning()

    def _check_pruning(self) -> None:
        stages = list(self.prune_after)
        require(
            stages and stages == sorted(set(stages) & set(range(self.depth))),
            f"prune_after {stages} must be rising block numbers from 0 to {self.depth - 1}",
        )
        require(self.temperature > 0, f"temperature must be above 0, not {self.temperature}")
        require(self.width % 4 == 0, "width must be a multiple of 4 for the score networks")
        multiple = math.lcm(6, self.completion_heads)
        require(
            self.completion_width > 0 and self.completion_width % multiple == 0,
            f"completion_width must be a multiple of 6 and of completion_heads, so of {multiple}",
        )

    @property
    def is_sparse(self) -> bool:
        return self.prune_ratio > 0

    @property
    def patch(self) -> int:
        return {"patch4": 4, "patch16": 16}.get(self.decoder, 8)

    @property
    def pools_tokens(self) -> bool:
        """Whether the decoder's coarsest level is half the token grid's size."""
        return self.decoder in ("patch4", "patch8_pooled")

    @property
    def decoder_levels(self) -> int:
        """The number of token maps that the decoder takes."""
        return {"patch4": 2, "patch8": 3}.get(self.decoder, 4)

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(side // self.patch for side in self.window)

    @property
    def token_counts(self) -> list[int]:
        """The number of patch tokens at the start, and after each pruning stage."""
        # The fraction is exact, because 1000 × (1 − 0.9) is just under 100 in floating point.
        share = 1 - Fraction(str(self.prune_ratio))
        counts = [math.prod(self.grid)]
        for _ in self.prune_after if self.is_sparse else ():
            counts.append(max(math.floor(counts[-1] * share), 1))
        return counts


@dataclass
class Preprocessing:
    """The preprocessing of every scan, in training and in inference."""

    spacing: tuple[float, float, float] | None = None
    """The voxel size in millimetres to resample scans to. The default is the data's median."""
    normalise: Literal["zscore", "nonzero", "range"] = "zscore"
    """How each channel of a scan is normalised. `zscore` (MRI) standardises all voxels, `nonzero`
    (skull-stripped MRI) the non-zero ones, and `range` (CT) rescales `input_range`. Padding is
    the darkest value, 0, or the lower end of `output_range`."""
    input_range: tuple[float, float] = (-175.0, 250.0)
    """With `range`, intensities are clipped to this and mapped to `output_range`."""
    output_range: tuple[float, float] = (0.0, 1.0)
    crop: bool = False
    """Leave out empty borders: voxels that are 0 or, for `range`, at its lower end."""

    def check(self) -> None:
        require(not self.spacing or min(self.spacing) > 0, "spacing must be above 0")
        for name in ("input_range", "output_range"):
            low, high = getattr(self, name)
            require(low < high, f"{name} must be [low, high], not [{low}, {high}]")


@dataclass
class Augmentation:
    """How training crops are drawn and perturbed."""

    foreground: float = 0.5
    """The probability that a crop is centred on a labelled voxel."""
    flip_axes: tuple[int, ...] = (0, 1, 2)
    """The axes to flip. Leave out 0, left to right, if the labels tell left from right."""
    flip: float = 0.5
    """The probability of a flip along each of `flip_axes`."""
    quarter_turn: float = 0.0
    """The probability of a rotation by 90, 180 or 270 degrees in the axial plane."""
    warp: float = 0.0
    """The probability of a random rotation, zoom and translation, within the `warp_*` limits."""
    warp_degrees: float = 15.0
    warp_zoom: float = 0.15
    warp_voxels: float = 3.0
    gain: float = 0.1
    """The probability that intensities are multiplied by 1 ± `intensity`."""
    offset: float = 0.1
    """The probability that ± `intensity` is added to them."""
    intensity: float = 0.1

    def check(self) -> None:
        check_fractions(self, "foreground", "flip", "quarter_turn", "warp", "gain", "offset")
        check_fractions(self, "warp_zoom", "intensity")
        check_at_least(0, self, "warp_degrees", "warp_voxels")
        require(set(self.flip_axes) <= {0, 1, 2}, "flip_axes may hold only 0, 1 and 2")


@dataclass
class Inference:
    """Sliding-window inference over a whole scan."""

    overlap: float = 0.5
    """The share of a window that the next one covers again."""
    blend: Literal["uniform", "gaussian"] = "gaussian"
    """How overlapping windows' logits are averaged. `gaussian` weights their centres more."""
    mirror_axes: tuple[int, ...] = ()
    """Test-time augmentation: average over flips along these axes. Each doubles the time."""
    batch_size: int = 4
    """The number of windows per forward pass."""

    def check(self) -> None:
        check_at_least(1, self, "batch_size")
        require(0 <= self.overlap <= 0.9, f"overlap must be from 0 to 0.9, not {self.overlap}")
        require(set(self.mirror_axes) <= {0, 1, 2}, "mirror_axes may hold only 0, 1 and 2")


@dataclass
class Config(RunConfig):
    """Train a token-sparse 3-D segmenter. Without --data it learns from generated phantoms.

    --lr X is the original project's base learning rate, and is scaled by the batch: it needs
    --batch_size beside it, and sets schedule.lr to X * batch_size / 256. Give --schedule.lr to
    set the learning rate itself.
    """

    recipe = "segmentation"
    presets = Path(__file__).parent / "presets"
    may_change = ("inference.*",)
    weight_keys = ("init", "init_encoder")
    # Unlike in the other recipes, `lr` is no alias of `schedule.lr`: `translate` scales it.
    key_aliases: ClassVar[dict[str, str]] = {}

    steps: int = 300
    batch_size: int = 2
    save_every: int = 100
    validate_every: int = 100
    channels: int = 1
    """The number of modalities per scan. Training reads this from the data."""
    labels: dict[str, int] = field(default_factory=lambda: {"organ": 1, "lesion": 2})
    """Each structure's name and label value; 0 is background. Training reads them from the data."""
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Learn and score these named sets of label values, which may overlap, in place of labels."""
    key_labels: tuple[int, ...] = ()
    """Pick the best checkpoint by `key_dice`, the mean over these label values alone."""
    fold: int | None = None
    """Validate on this fifth (0 to 4) of the training list."""
    fold_seed: int = 12345
    """The seed that shuffles the training list before it is split into folds."""
    init_encoder: str | None = None
    """Start the encoder alone from these weights."""
    model: ModelConfig = field(default_factory=ModelConfig)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    augmentation: Augmentation = field(default_factory=Augmentation)
    inference: Inference = field(default_factory=Inference)
    schedule: Schedule = field(default_factory=lambda: Schedule(1e-2, warmup=20, decay="cosine"))
    weight_decay: float = 0.05
    layer_decay: float = 0.75
    """Layer-wise decay: each encoder block's learning rate is this times the next block's."""
    cross_entropy: float = 1.0
    """The weight of the cross-entropy beside the Dice loss."""

    def check(self) -> None:
        super().check()
        check_at_least(1, self, "channels")
        check_at_least(0, self, "weight_decay", "cross_entropy", "fold_seed")
        check_fractions(self, "layer_decay")
        require(self.fold in (None, *range(5)), f"fold must be from 0 to 4, not {self.fold}")
        require(self.labels, "labels must name at least one structure")
        require(all(self.regions.values()), "each of the regions needs at least one label value")
        require(not (self.regions and self.key_labels), "key_labels cannot be used with regions")
        require(
            not self.augmentation.quarter_turn or self.model.window[0] == self.model.window[1],
            "augmentation.quarter_turn needs a model.window whose first two sides are equal",
        )

    def variant(self) -> list[str]:
        is_named_dense = "dense" in Path(self.config or "").stem
        words = [] if self.model.is_sparse or is_named_dense else ["dense"]
        return words + [f"fold{self.fold}"] * (self.fold is not None)

    def translate(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return translate_original_keys(values, self)
