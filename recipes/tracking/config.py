"""The tracker's settings. The defaults are the `demo` preset."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from recipes.tracking.compat import settings as original_settings
from toolkit import RunConfig, Schedule, UserError, require
from toolkit.config import apply_layers, check_at_least, check_fractions, override

if TYPE_CHECKING:
    from toolkit.checkpoint import SavedModel

PUBLISHED_BACKBONES = ("s_tiny", "s_small")
Protocol = Literal["otb", "got10k", "lasot", "trackingnet"]
_GONE_SHARE = 0.2
_KEPT_BY_A_MODEL = ("model", "tracker", "pairs", "loss", "schedule")


@dataclass
class ModelConfig:
    """The network, and the size and context of its input crops."""

    backbone: str = "resnet10t"
    """The backbone: s_tiny, s_small, or the name of a timm model."""
    architecture: Literal["siamabc", "fear"] = "siamabc"
    """`fear` has no filtration, a shorter box tower, and batch norms with fixed statistics."""
    pretrained: bool = False
    """Start the backbone from ImageNet weights, which are downloaded once."""
    pretrained_file: str | None = None
    """A local file of the timm model's weights, to use in place of the download."""
    frozen: bool = False
    """Freeze the backbone's weights and batch-norm statistics."""
    stride: int = 8
    """The number of crop pixels per cell of the score map."""
    stages: list[int] = field(default_factory=list)
    """The strides of the timm stages whose features are concatenated. By default only `stride`."""
    template_size: int = 48
    """The side of a template crop, in pixels."""
    search_size: int = 96
    """The side of a search crop, in pixels."""
    template_context: float = 0.5
    """The margin on each side of a template's box, in box sizes."""
    search_context: float = 1.5
    """The margin on each side of the last box in which the target is sought, in box sizes."""
    width: int = 48
    """The number of channels in the neck and the heads."""
    score_layers: int = 2
    """The depth of the score tower."""
    correlation: Literal["dot", "cosine"] = "cosine"
    """`dot` is the paper's. `cosine` has no learned encoder, so it matches from the first step."""
    output_scale: float = 1.0
    """The factor on the heads' raw outputs."""
    dynamic_search: bool = False
    """Fuse the search crop with an earlier frame's. This nearly doubles the cost of training."""
    head_filtration: bool = True
    """Use fast mixed filtration in the heads too. The earliest published files have none."""
    projector_width: int = 128
    """The width of the SimSiam projector. 0 drops it, and the losses that need it."""
    predictor_width: int = 32
    """The hidden width of the SimSiam predictor."""

    def check(self) -> None:
        check_at_least(1, self, "stride", "width", "score_layers", "predictor_width")
        check_at_least(0, self, "template_context", "search_context", "projector_width")
        require(self.output_scale > 0, f"output_scale must be above 0, not {self.output_scale}")
        for name in ("template_size", "search_size"):
            size = getattr(self, name)
            require(
                size % self.stride == 0 and 3 * self.stride <= size <= 1024,
                f"{name} must be a multiple of the stride, from {3 * self.stride} to 1024, "
                f"not {size}",
            )
        require(
            self.backbone not in PUBLISHED_BACKBONES or (self.stride == 16 and not self.stages),
            f"backbone {self.backbone} has one stage, of stride 16; start from -c {self.backbone}",
        )


@dataclass
class TrackerConfig:
    """Inference settings. None of this affects training."""

    smooth: bool = True
    """Penalise jumps and changes of shape, and smooth the size. Otherwise the top score wins."""
    window_influence: float = 0.38
    """The weight of the cosine window, which favours cells near the last position."""
    penalty_k: float = 0.062
    """The strength of the penalty on changes of size and aspect ratio."""
    size_rate: float = 0.4
    """How far the box's size moves towards the predicted size, at full confidence."""
    smoothing: Literal["centre", "corner"] = "centre"
    """`corner` is the original's: it squares the size's step, and fixes the top-left corner."""
    whole_pixels: bool = False
    """Truncate crops, and round and slide boxes into the frame, as the original does."""
    dynamic_update: bool = True
    """Refresh the dynamic template from the latest frame of above-average confidence."""
    update_every: int = 10
    """The number of frames between updates of the dynamic template."""
    adaptation: float = 0.1
    """The share of the heads' batch-norm statistics that comes from the current frame."""
    appearance: float = 10.0
    """The weight, in each cell's logit, of its box's similarity to the target's recent features."""
    score_offset: float = 0.0
    """The logit at which the confidence is 0.5. Training calibrates it for each checkpoint."""
    lost_below: float = 0.5
    """The confidence under which the target is flagged as lost, and the template is not updated."""
    redetect: bool = True
    """Search the whole frame for a lost target: from the fourth lost frame on, three regions a
    frame, nearest first. For 15 frames after a find, the old place wins if the target is back."""
    found_above: float = 0.8
    """With `redetect`, the minimum confidence to update the template or accept a re-detection. For
    a re-detection it falls to `lost_below` as the confidence at the old place falls to 0."""
    anchor: float = 0.0
    """The share of each prediction that comes from the first template alone, which cannot drift."""
    momentum: float = 0.0
    """The share of the expected step by which the search is centred ahead of the last box."""

    @property
    def gone_below(self) -> float:
        """The confidence under which the target is gone. Above it, it may only have changed."""
        return _GONE_SHARE * self.lost_below

    def check(self) -> None:
        check_fractions(self, "window_influence", "size_rate", "adaptation")
        check_fractions(self, "lost_below", "found_above", "anchor", "momentum")
        check_at_least(0, self, "penalty_k", "appearance")
        check_at_least(1, self, "update_every")


@dataclass
class PairConfig:
    """The settings for drawing the crops of a training sample."""

    negatives: float = 0.15
    """The share of samples whose search crop does not hold the target."""
    context: float = 3.5
    """A search crop is half as wide as the box with this margin, in box sizes, on each side."""
    context_range: float = 0.5
    """The width of the range that this margin is drawn from."""
    scale: float = 0.25
    """The largest share by which each side of the search crop is then changed."""
    shift: float = 0.28
    """The largest shift of the search crop's centre, as a share of its side."""
    dynamic_jitter: float = 0.1
    """Noise on the dynamic template's box, in box sizes. It imitates a predicted box."""
    cache_crops: bool = False
    """Keep each box's surroundings under `cache_dir`, so that large frames are decoded once."""
    vanished: float = 0.0
    """The share of the negatives from photos that show the target's own place, without it."""

    def check(self) -> None:
        check_fractions(self, "negatives", "scale", "shift", "dynamic_jitter", "vanished")
        check_at_least(0, self, "context_range")
        check_at_least(self.context_range / 2, self, "context")
        require(self.scale < 1, "scale must be below 1")


@dataclass
class LossConfig:
    """The weight of each loss term, under its name in `losses.py`, and how targets are assigned."""

    score: float = 1.5
    """Cross-entropy, with the positive and the negative cells weighing half each."""
    box: float = 1.5
    """One minus the IoU, near the target's centre."""
    rival: float = 0.5
    """The cross-entropy of the top score outside the box. The paper has no such term."""
    transitive: float = 0.1
    """The SimSiam term that draws the mixed template and the mixed search features together."""
    regulariser: float = 0.1
    """The SimSiam term that draws the mixed template and the plain search features together."""
    absent: float = 0.05
    """The SimSiam term that pushes the two mixed features apart in negative pairs."""
    positives: Literal["box", "centre"] = "centre"
    """The cells labelled positive: all in the box, as in the paper, or its central ones."""
    signed_overlap: bool = False
    """Let an intersection be negative, as the original does for cells outside the box."""

    def check(self) -> None:
        check_at_least(0, self, *(item.name for item in fields(self) if item.type is float))


@dataclass
class Source:
    """One collection in the training mix."""

    path: str = ""
    weight: float = 1.0
    """Samples are drawn from each collection in proportion to this. `data` weighs 1."""
    frame_gap: int = 150
    """The most frames between a template and its search frame."""

    def check(self) -> None:
        require(self.path, "path is missing")
        require(self.weight > 0, f"weight must be above 0, not {self.weight}")
        check_at_least(0, self, "frame_gap")


@dataclass
class Config(RunConfig):
    """Train the SiamABC single-object tracker on annotated videos, or on plain photos."""

    recipe = "tracker"
    presets = Path(__file__).parent / "presets"
    # A resume checks the data by its fingerprint, so the paths to it may change.
    may_change = ("tracker.*", "extra_data", "extra_val_data")
    weight_keys = ("init", "model.pretrained_file")

    steps: int = 450
    batch_size: int = 8
    save_every: int = 150
    validate_every: int = 450
    extra_data: list[Source] = field(default_factory=list)
    """More training data, as `[{path: lasot, weight: 0.5}, ...]`."""
    extra_val_data: list[str] = field(default_factory=list)
    """More validation data, scored together with `val_data`."""
    photo_clips: int = 12
    """The number of validation clips that are made from a collection of photos."""
    protocol: Protocol = "otb"
    """The benchmark whose rules the success and precision curves follow."""
    weight_decay: float = 0.01
    """AdamW's weight decay, on every trained parameter."""
    schedule: Schedule = field(default_factory=lambda: Schedule(3e-3, warmup=30, decay="cosine"))
    model: ModelConfig = field(default_factory=ModelConfig)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    pairs: PairConfig = field(default_factory=PairConfig)
    loss: LossConfig = field(default_factory=LossConfig)

    def translate(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Translate the original's keys. Without a preset, `init` brings its own settings."""
        values = original_settings.translate(values)
        if values.get("init") and self == type(self)():
            with suppress(UserError):  # A run that resumes no longer needs its initial weights.
                return vars(override(self.for_model(str(values["init"])), values))
        return values

    @classmethod
    def for_model(cls, model: "str | Path | SavedModel") -> Self:
        """Return the settings with which to use or fine-tune a trained model."""
        # These load torch, for which `--help` should not wait.
        from recipes.tracking.compat.checkpoints import infer_architecture
        from toolkit.checkpoint import SavedModel, find_model

        found = model if isinstance(model, SavedModel) else find_model(model)
        if isinstance(found, SavedModel):
            saved = found.config(cls)
            return cls(**{name: getattr(saved, name) for name in _KEPT_BY_A_MODEL})
        preset, settings = infer_architecture(found)
        return apply_layers(cls(), preset, {"model": settings})

    def check_adaptation(self) -> None:
        require(
            self.model.architecture != "fear" or not self.tracker.adaptation,
            "FEAR has no batch-norm statistics to adapt; give --tracker.adaptation 0",
        )

    def check(self) -> None:
        super().check()
        self.check_adaptation()
        check_at_least(1, self, "photo_clips")
        check_at_least(0, self, "weight_decay")
        require(
            not self.model.projector_width or self.batch_size >= 2 * self.accumulate,
            "the projector's batch norm needs 2 samples in each micro-batch; raise --batch_size, "
            "or leave it out with --model.projector_width 0",
        )
