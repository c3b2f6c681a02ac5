"""The keys of the original project's YAML files and command lines, in our terms."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit import UserError, logger, require
from toolkit.config import apply_layers, as_plain, flatten

if TYPE_CHECKING:
    from recipes.volumes.config import Config

_RENAMED = {
    "in_chans": "channels",
    "encoder_embed_dim": "model.width",
    "encoder_depth": "model.depth",
    "encoder_num_heads": "model.heads",
    "drop_path": "model.drop_path",
    "tp_ratio": "model.prune_ratio",
    "tp_tau": "model.temperature",
    "share_pred": "model.share_scorer",
    "compl_embed_dim": "model.completion_width",
    "compl_depth": "model.completion_depth",
    "compl_num_heads": "model.completion_heads",
    "feature_size": "model.features",
    "randflipd_prob": "augmentation.flip",
    "randrotate90d_prob": "augmentation.quarter_turn",
    "randscaleintensityd_prob": "augmentation.gain",
    "randshiftintensityd_prob": "augmentation.offset",
    "infer_overlap": "inference.overlap",
    "ts_fold": "fold",
    "data_seed": "fold_seed",
    "pretrain": "init_encoder",
}
_GATHERED = {
    "model.window": ("roi_x", "roi_y", "roi_z"),
    "preprocessing.spacing": ("space_x", "space_y", "space_z"),
    "preprocessing.input_range": ("a_min", "a_max"),
    "preprocessing.output_range": ("b_min", "b_max"),
}
_IN_EPOCHS = {
    "epochs": "steps",
    "warmup_epochs": "schedule.warmup",
    "eval_freq": "validate_every",
    "save_freq": "save_every",
}
_DECODERS = {
    "UNETRx8_decoder": "patch8",
    "UNETRx8_decoderv2": "patch8_pooled",
    "UNETR_decoder": "patch16",
}
_IS_SPARSE = {
    "proj_name": {"AdaSeg3D": True, "UNETR3D": False},
    "enc_arch": {"VisionTransformerTokenPruningV1": True, "ViTBackbone": False},
}
# These presets hold what the original's code fixes for each `dataset`.
_PRESETS = {"btcv": "btcv", "msd_brats": "brats"}
_TRAINING_CASES = {"btcv": 18, "brats": 387}
_LABEL_KEYS = ("channels", "labels", "regions", "key_labels", "fold", "cross_entropy")
_GROUPS = ("model", "preprocessing", "augmentation", "inference", "schedule")


def translate(values: Mapping[str, Any], base: "Config") -> dict[str, Any]:
    """`values` with the original's keys replaced. Ours pass through."""
    left = {key.lower(): value for key, value in values.items()}
    is_whole_file = not left.keys().isdisjoint(_IS_SPARSE)
    if is_whole_file:
        left = {key: value for key, value in left.items() if value not in ("", "null", "~", None)}

    ours: dict[str, Any] = {}
    if "dataset" in left:
        base = _preset(_choose(left, "dataset", _PRESETS), base)
        ours |= {key: getattr(base, key) for key in (*_LABEL_KEYS, *_GROUPS)}
    ours |= {new: left.pop(old) for old, new in _RENAMED.items() if old in left}
    current = dict(flatten(as_plain(base)))
    for new, olds in _GATHERED.items():
        if not left.keys().isdisjoint(olds):
            defaults = current[new] or [1] * len(olds)
            ours[new] = [left.pop(old, now) for old, now in zip(olds, defaults, strict=True)]
    if "data_path" in left or "json_list" in left:
        data = Path(base.data or "")
        folder, name = (data.parent, data.name) if data.suffix == ".json" else (data, "")
        ours["data"] = str(Path(left.pop("data_path", folder), left.pop("json_list", name)))
    ours |= _architecture(left, base)
    ours |= _budget(left, base)

    if is_whole_file:
        unused = [key for key in left if key.partition(".")[0] not in vars(base)]
        if unused:
            logger.warning(f"these keys of the original have no use here: {', '.join(unused)}")
        left = {key: value for key, value in left.items() if key not in unused}
    return ours | {key: value for key, value in values.items() if key.lower() in left}


def _architecture(left: dict[str, Any], base: "Config") -> dict[str, Any]:
    ours: dict[str, Any] = {}
    is_sparse = [_choose(left, key, kinds) for key, kinds in _IS_SPARSE.items() if key in left]
    if not all(is_sparse):
        ours["model.prune_ratio"] = 0
    if "tp_loc" in left:
        ours["model.prune_after"] = str(left.pop("tp_loc")).split("-")
    if "perturbation" in left:
        ours["model.gumbel_noise"] = _choose(left, "perturbation", {"gumbel": True, "none": False})
    if "dec_arch" in left:
        ours["model.decoder"] = _choose(left, "dec_arch", _DECODERS)
    if "patch_size" in left:
        patch = 16 if ours.get("model.decoder", base.model.decoder) == "patch16" else 8
        require(
            _number(left, "patch_size") == patch,
            f"patch_size must be {patch} for this decoder; choose another with dec_arch",
        )
    # These select among parts that we have only one of, and their keys are not all documented.
    for key, value in left.items():
        is_omitted = value in ("FusionNetV2", "CompletionNet", "AttPredictor", "PatchEmbed2P1D")
        require(not is_omitted, f"{key}: the original's {value} is not supported")
    return ours


def _budget(left: dict[str, Any], base: "Config") -> dict[str, Any]:
    """The original counts its batch in volumes, scales the rate by it, and measures in epochs."""
    ours: dict[str, Any] = {}
    if left.keys().isdisjoint(("lr", "num_samples", *_IN_EPOCHS)):
        return ours
    require(
        "batch_size" in left,
        "the original's lr, num_samples and epochs depend on its batch_size; give that beside "
        "them, or use schedule.lr, batch_size and steps",
    )
    volumes = _number(left, "batch_size")
    require(volumes >= 1, f"batch_size must be at least 1, not {volumes:g}")
    crops = _number(left, "num_samples") if "num_samples" in left else 1
    ours["batch_size"] = round(volumes * crops)
    if "lr" in left:
        ours["schedule.lr"] = _number(left, "lr") * volumes / 256
    cases = [n for name, n in _TRAINING_CASES.items() if _preset(name, base).labels == base.labels]
    for old in _IN_EPOCHS.keys() & left.keys():
        require(cases, f"{old} needs the key dataset beside it; or use {_IN_EPOCHS[old]}")
        ours[_IN_EPOCHS[old]] = round(_number(left, old) * math.ceil(cases[0] / volumes))
    return ours


def _preset(name: str, base: "Config") -> "Config":
    return apply_layers(type(base)(), name, {})


def _choose(left: dict[str, Any], key: str, meanings: Mapping[str, Any]) -> Any:
    value = left.pop(key)
    for name, meaning in meanings.items():
        if name.lower() == str(value).lower():
            return meaning
    raise UserError(f"{key} must be one of {', '.join(meanings)}, not {value!r}")


def _number(left: dict[str, Any], key: str) -> float:
    value = left.pop(key)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    require(math.isfinite(number), f"{key} must be a number, not {value!r}")
    return number
