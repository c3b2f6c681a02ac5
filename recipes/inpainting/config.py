"""The settings of the three inpainting recipes. The defaults are a toy, for trying them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Literal

from recipes.inpainting.networks.shapes import (
    DiscriminatorShape,
    EncoderShape,
    GeneratorShape,
    TransformerShape,
    UpsamplerShape,
)
from toolkit import RunConfig, Schedule, files, ramp, require
from toolkit.config import check_at_least, check_fractions, override, preset_names, read_yaml

_PRESETS = Path(__file__).parent / "presets"
_HARMLESS_STAGE_KEYS = ("stages.*_every", "stages.*.keep", "stages.*.accumulate")
MAX_SIDE = 4096


def _check_sides(group: object, *names: str) -> None:
    for name in names:
        side = getattr(group, name)
        is_off = not side and name in ("crop", "max_size")
        require(
            is_off or (32 <= side <= MAX_SIDE and side % 8 == 0),
            f"{name} must be a multiple of 8 from 32 to {MAX_SIDE}, not {side}",
        )


@dataclass
class Masks:
    """Where the training holes come from."""

    style: Literal["training", "thin", "medium", "thick"] = "training"
    """Which of LaMa's mixes of strokes and boxes to generate."""
    files: list[str] = field(default_factory=list)
    """Folders or lists of mask images to use instead. White is the hole."""
    shares: list[float] = field(default_factory=list)
    """How often each of `files` is drawn from. One more share is for the union of one from each."""

    def check(self) -> None:
        count = len(self.files)
        require(
            len(self.shares) in (0, count, count + bool(count)),
            f"shares needs a number for each of the {count} masks.files, and at most one more",
        )
        require(
            not self.shares or (min(self.shares) >= 0 and math.isclose(sum(self.shares), 1)),
            "shares must add up to 1",
        )


@dataclass
class Augment:
    """The largest of each random distortion, which 0 turns off. The preset `lama` has LaMa's."""

    perspective: float = 0.0
    """How far the corners move, as a share of the sides."""
    scale: float = 0.0
    """The change of size, as a share."""
    rotation: float = 0.0
    """The rotation, in degrees."""
    optical: float = 0.0
    """The coefficient of barrel or pincushion distortion."""
    clahe: float = 0.0
    """The clip limit of local histogram equalisation, from 1 up."""
    brightness: float = 0.0
    """The change of brightness, as a share of white."""
    contrast: float = 0.0
    """The change of contrast, as a share."""
    hue: float = 0.0
    """The shift of hue, out of 180."""
    saturation: float = 0.0
    """The shift of saturation, out of 255."""
    value: float = 0.0
    """The shift of value, out of 255."""

    def check(self) -> None:
        check_at_least(0, self, *vars(self))
        check_fractions(self, "perspective", "scale", "optical", "brightness", "contrast")
        require(not 0 < self.clahe < 1, "clahe must be 0, or at least 1")
        require(max(vars(self).values()) <= 255, "no limit may be over 255")

    @property
    def moves_pixels(self) -> bool:
        return bool(self.perspective or self.scale or self.rotation or self.optical)


@dataclass
class StructureMaps:
    """How the edges and lines of an image are found."""

    sigma: float = 1.5
    """The blur before Canny's edge detector, at sides up to 256."""
    sigma_512: float = 2.5
    """The blur at a side of 512. Other sides are interpolated."""
    detector: str | None = None
    """LSM-HAWP weights to find lines with. By default OpenCV's segment detector does."""
    wireframes: str | None = None
    """A folder of ZITS's wireframe pickles, with the training photos' lines."""

    def check(self) -> None:
        check_at_least(0, self, "sigma", "sigma_512")

    def sigma_at(self, side: int) -> float:
        return max(self.sigma + (self.sigma_512 - self.sigma) * max(side - 256, 0) / 256, 0)


@dataclass
class Losses:
    """The weights of the terms in `losses.py`."""

    known: float = 1.0
    """The weight of L1 outside the hole."""
    hole: float = 10.0
    """The weight of L1 inside it. The papers have 0, which suits only long runs."""
    adversarial: float = 0.02
    """The adversarial weight. With this and `feature_matching` at 0 there is no discriminator."""
    feature_matching: float = 0.2
    """The weight of the distance between the discriminator's features."""
    r1: float = 0.001
    """The weight of the penalty on the discriminator's gradient at real images."""
    fake_only_in_hole: bool = True
    """Teach the discriminator that a prediction's patches outside the hole are real."""
    perceptual: float = 0.0
    """The weight of the distance between a dilated ResNet's features."""
    perceptual_network: str = "timm/resnet50.a1_in1k"
    """`timm/NAME`, or the file of MIT's ADE20K encoder, which the papers use."""
    perceptual_batch_statistics: bool = False
    """Let that network normalise by each batch's statistics, as ZITS's program does by accident."""

    def check(self) -> None:
        weights = (key for key, value in vars(self).items() if type(value) in (int, float))
        check_at_least(0, self, *weights)


@dataclass
class Stage:
    """An earlier stage of a ZITS run. What is unset here is taken from the last stage."""

    weights: str | None = None
    """Use these weights, and skip the stage."""
    steps: int = 100
    schedule: Schedule = field(default_factory=Schedule)
    schedule_steps: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    save_every: int | None = None
    validate_every: int | None = None
    log_every: int | None = None
    keep: int | None = None

    def overrides(self) -> dict[str, Any]:
        """Return the settings in which this stage differs from the last."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return {key: given[key] for key in given if key not in ("weights", "discriminator")}


@dataclass
class LamaStage(Stage):
    steps: int = 240
    schedule: Schedule = field(default_factory=lambda: Schedule(4e-3, 20, "cosine", 0.05))
    size: int | None = None
    crop: int | None = None
    discriminator: str | None = None
    """A discriminator to go with `weights`, if it does not lie beside them."""


@dataclass
class TransformerStage(Stage):
    epochs_set_length: ClassVar[bool] = True

    steps: int = 150
    schedule: Schedule = field(default_factory=lambda: Schedule(3e-3, 20, "cosine", 0.1))
    epochs: float | None = None
    """Train for this many passes over the data, in place of `steps`."""
    mask_predict_from: float = 0.8
    augment: Augment = field(default_factory=Augment)


@dataclass
class UpsamplerStage(Stage):
    steps: int = 100
    schedule: Schedule = field(default_factory=lambda: Schedule(5e-3))


@dataclass
class Stages:
    lama: LamaStage = field(default_factory=LamaStage)
    tsr: TransformerStage = field(default_factory=TransformerStage)
    ssu: UpsamplerStage = field(default_factory=UpsamplerStage)


@dataclass
class PhotoConfig(RunConfig):
    """The settings that the three recipes share."""

    data: str | None = None
    """Photos: a folder tree, a list file, parquet files, a Hub dataset, or one large photo."""
    built_in: Literal["photos", "brick"] = "photos"
    """The photos to use without `data`: fifteen of scikit-image's, or its brick wall alone."""
    tile: int = 0
    """A single photo is cut into squares of this side. By default a quarter of its shorter side."""
    stream: bool = False
    """Read the data as it is needed: parquet or WebDataset shards, or a Hub dataset."""
    stream_window: int = 5000
    """A stream is shuffled this many photos at a time. Each process holds twice as many files."""
    save_every: int = 100
    validate_every: int = 100
    log_every: int = 20
    structure: StructureMaps = field(default_factory=StructureMaps)

    def check(self) -> None:
        super().check()
        check_at_least(1, self, "stream_window")
        check_at_least(0, self, "tile")
        require(self.data or not self.stream, "stream needs --data")
        advice = "a stream has no length to count epochs by, so give the steps"
        require(not (self.pending_epochs and self.stream), advice)


@dataclass
class MaskedPhotoConfig(PhotoConfig):
    # A resume checks the mask files' fingerprints, so their paths may change.
    may_change: ClassVar[tuple[str, ...]] = ("masks.files", "val_masks")

    masks: Masks = field(default_factory=Masks)
    val_masks: str | None = None
    """A folder or list of masks; photo i takes mask i, by name. By default, generated ones."""


@dataclass
class SsuConfig(PhotoConfig):
    """Train SSU, which doubles the size of edge and line maps."""

    recipe = "ssu"
    presets = _PRESETS / "ssu"

    steps: int = UpsamplerStage.steps
    size: int = TransformerShape.size
    """The side of the maps that it learns to double."""
    upsampler: UpsamplerShape = field(default_factory=UpsamplerShape)
    schedule: Schedule = field(default_factory=lambda: UpsamplerStage().schedule)

    def check(self) -> None:
        super().check()
        require(16 <= self.size <= MAX_SIDE, f"size must be from 16 to {MAX_SIDE}")


@dataclass
class TsrConfig(MaskedPhotoConfig):
    """Train TSR, the transformer that continues edges and lines into a hole."""

    recipe = "tsr"
    presets = _PRESETS / "tsr"

    steps: int = TransformerStage.steps
    mask_predict_from: float = TransformerStage.mask_predict_from
    """The share of the schedule after which it also learns from partly filled holes."""
    init_step: int = 0
    """The step that the `init` weights had reached, to carry on from there."""
    augment: Augment = field(default_factory=Augment)
    transformer: TransformerShape = field(default_factory=TransformerShape)
    schedule: Schedule = field(default_factory=lambda: TransformerStage().schedule)

    def check(self) -> None:
        super().check()
        check_at_least(0, self, "init_step")
        check_fractions(self, "mask_predict_from")


@dataclass
class FtrConfig(MaskedPhotoConfig):
    """Train an inpainter: ZITS, after any earlier stage that has no weights, or LaMa alone."""

    recipe = "ftr"
    presets = _PRESETS / "ftr"
    code_keys = ("generator.factory",)
    weight_keys = ("init", "stages.lama.weights", "stages.tsr.weights", "stages.ssu.weights")
    may_change = (*MaskedPhotoConfig.may_change, "scores", *_HARMLESS_STAGE_KEYS)

    steps: int = 60
    lama: bool = False
    """Train LaMa alone, without edges and lines."""
    init_step: int = 0
    """The step that the `init` weights had reached, to carry on from there."""
    size: int = 256
    """Photos are resized to this side for training."""
    max_size: int = 0
    """If set, the side moves between this and `size`, batch by batch."""
    size_period: int = 1000
    """Steps in which the side goes down and up again."""
    keep_aspect: bool = False
    """Resize the shorter side and crop a square, rather than squash the photo as ZITS does."""
    crop: int = 128
    """Train on random crops of at most this side, taken after resizing. 0 takes no crop."""
    val_size: int = 256
    """Photos are squashed to this side for validation and tests."""
    mix_start: int = 10
    """Up to this step the encoder sees true edges and lines."""
    mix_end: int = 40
    """From this step on it sees only TSR's."""
    ema_decay: float = 0.0
    """The decay of an EMA of the weights, which is then validated and used. 0 keeps none."""
    scores: list[Literal["zits", "lpips", "fid", "dino"]] = field(default_factory=list)
    """More test scores: ZITS's inflated PSNR and SSIM, LPIPS, FID, FID on DINOv2 features."""
    weight_decay: float = 0.0
    """AdamW's weight decay for the generator and the encoder."""
    discriminator_weight_decay: float = 0.0
    schedule: Schedule = field(default_factory=lambda: Schedule(1e-3, 0, "cosine", 0.05))
    discriminator_lr: float = 1e-4
    """The discriminator's peak learning rate. Its schedule has the generator's shape."""
    encoder_warmup: int = 20
    """Steps over which the encoder's learning rate rises to the generator's."""
    encoder_gate: float = 0.0
    """The first weight of the encoder's features. From the paper's 0, only long runs open it."""
    augment: Augment = field(default_factory=Augment)
    losses: Losses = field(default_factory=Losses)
    generator: GeneratorShape = field(default_factory=GeneratorShape)
    discriminator: DiscriminatorShape = field(default_factory=DiscriminatorShape)
    encoder: EncoderShape = field(default_factory=EncoderShape)
    transformer: TransformerShape = field(default_factory=TransformerShape)
    upsampler: UpsamplerShape = field(default_factory=UpsamplerShape)
    stages: Stages = field(default_factory=Stages)

    def check(self) -> None:
        super().check()
        _check_sides(self, "size", "max_size", "crop", "val_size")
        require(not 0 < self.max_size < self.size, "max_size must be 0, or at least size")
        require(0 <= self.ema_decay < 1, "ema_decay must be 0, or a decay below 1 such as 0.999")
        check_at_least(2, self, "size_period")
        check_at_least(0, self, "init_step", "mix_start", "mix_end", "encoder_warmup")
        check_at_least(0, self, "discriminator_lr", "weight_decay", "discriminator_weight_decay")

    @property
    def has_fixed_size(self) -> bool:
        return not self.max_size or 0 < self.crop <= self.size

    @property
    def trains_discriminator(self) -> bool:
        needs_one = self.losses.adversarial or self.losses.feature_matching
        return self.mode == "train" and bool(needs_one)

    @property
    def preset(self) -> str | None:
        """The preset that `config` names, or that its file builds on."""
        return _config_layers(self.config)[0]

    def size_at(self, step: int) -> int:
        """Return the training size, which may move between `max_size` and `size` in steps of 8."""
        if not self.max_size:
            return self.size
        height = abs(2 * (step % self.size_period) / self.size_period - 1)
        levels = (self.max_size - self.size) // 8
        return self.size + 8 * min(int(height * (levels + 1)), levels)

    def predicted_count(self, step: int) -> int:
        """Count the samples, from the batch's start, that get TSR's maps and not the true ones."""
        if self.lama or step < self.mix_start:
            return 0
        return max(int(self.batch_size * ramp(step + 1, self.mix_start, self.mix_end)), 2)

    def variant(self) -> list[str]:
        return ["lama"] * self.lama

    def default_preset(self) -> str | None:
        if self.init or self.resume or self.stages.lama.weights:
            return None
        return "tiny" if self.data else None if self.val_data else "demo"

    def translate(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Make a preset's LaMa stage the whole run if `lama` is set. The user's values win."""
        literal = override(self, values)
        if self.lama or not literal.lama:
            return values
        preset, user_files = _config_layers(self.config)
        if self.config and not preset:
            return values
        return vars(reduce(override, [literal.stages.lama.overrides(), *user_files, values], self))


def _config_layers(source: str | None, folder: Path = Path()) -> tuple[str | None, list[dict]]:
    """Return the preset that a config builds on, and the settings of each file on top of it."""
    if source and source.lower() in preset_names(FtrConfig):
        return source.lower(), []
    path = folder / files.user_path(source or "")
    if not path.is_file():
        return None, []
    values = {key.lower(): value for key, value in read_yaml(path).items()}
    preset, parents = _config_layers(values.pop("config", None), path.parent)
    return preset, [*parents, values]
