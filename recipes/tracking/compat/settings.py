"""Translating the original program's config keys into this recipe's settings."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from toolkit import UserError, logger, require
from toolkit.config import flatten

_RENAMED = {
    "model.towernum": "model.score_layers",
    "model.adjust_channels": "model.width",
    "model.simsiam_dim": "model.projector_width",
    "model.simsiam_pred_dim": "model.predictor_width",
    "tracker.template_size": "model.template_size",
    "tracker.instance_size": "model.search_size",
    "tracker.total_stride": "model.stride",
    "tracker.template_bbox_offset": "model.template_context",
    "tracker.lr": "tracker.size_rate",
    "tracker.n": "tracker.update_every",
    "sizes.search_image_scale": "pairs.scale",
    "sizes.context_range": "pairs.context_range",
    "loss.coeffs.target_classification_key": "loss.score",
    "loss.coeffs.target_regression_label_key": "loss.box",
    "batch_size.train": "batch_size",
    "num_workers": "workers",
}
# These keys only get a warning. The original ignores them too, or something else decides them here.
_UNUSED = (
    *("optimizer.*", "scheduler.*", "early_stopping", "save_top_k", "*conv_block"),
    *("*frame_offset", "*template_image_shift", "*template_image_scale", "tracker.score_size"),
    *("batch_size.val", "metric_mode", "ddp", "sync_bn"),
)
_BACKBONES = {"s": "s_tiny", "m": "s_small"}
_SAMPLES_PER_EPOCH, _BATCH_SIZE, _SEARCH_SIZE = 1_350_000, 32, 256


def translate(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten `values` to dotted keys, and translate the original's. Others pass through."""
    flat = dict(flatten(values))
    original = {key.lower(): value for key, value in flat.items()}
    translated: dict[str, Any] = {}
    unused = []
    for key, value in flat.items():
        name = key.lower()
        is_lightning_precision = name == "precision" and str(value) in ("16", "32")
        if is_lightning_precision or any(fnmatch(name, pattern) for pattern in _UNUSED):
            unused.append(key)
        else:
            translated |= _translate_key(key, value, original)
    if str(original.get("tracker.windowing", "cosine")).lower() != "cosine":
        translated["tracker.window_influence"] = 0  # A flat window ranks all cells alike.
    if unused:
        logger.warning(f"these settings of the original have no effect: {', '.join(unused)}")
    return translated


def _translate_key(key: str, value: Any, original: Mapping[str, Any]) -> dict[str, Any]:
    match key.lower():
        case "model.model_size":
            require(str(value).lower() in _BACKBONES, f"{key} must be S or M, not {value!r}")
            return {"model.backbone": _BACKBONES[value.lower()]}
        case "model.max_layer":
            require(_number(key, value) == 4, f"{key} must be 4; see model.stride for other depths")
            return {}
        case "tracker.windowing":
            return {}
        case "tracker.search_context":
            return {"model.search_context": value, "pairs.context": 2 * _number(key, value)}
        case "sizes.search_image_shift":
            side = _number("instance_size", original.get("tracker.instance_size", _SEARCH_SIZE))
            return {"pairs.shift": _number(key, value) / max(side, 1)}
        case "train.datasets":
            return _training_mix(value)
        case "val.datasets":
            return {"extra_val_data": [row["root_dir"] for row in _entries(key, value, "root_dir")]}
        case "max_epochs":
            mix = _training_mix(original.get("train.datasets", []))["extra_data"]
            epoch = sum(source["weight"] for source in mix) or _SAMPLES_PER_EPOCH
            batch_size = original.get("batch_size.train", original.get("batch_size", _BATCH_SIZE))
            samples = _number(key, value) * epoch
            return {"steps": int(samples / max(_number("batch_size", batch_size), 1))}
        case name:
            return {_RENAMED.get(name, key): value}


def _training_mix(datasets: Any) -> dict[str, Any]:
    entries = _entries("train.datasets", datasets, "sampling.data_path")
    paths = [entry["sampling.data_path"] for entry in entries]
    weights = [_number("num_samples", entry.get("sampling.num_samples", 1)) for entry in entries]
    mix = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    key = "sampling.negative_ratio"
    ratios = [_number(key, entry[key]) for entry in entries if key in entry]
    return {"extra_data": mix} | ({"pairs.negatives": max(ratios)} if ratios else {})


def _entries(key: str, value: Any, needed: str) -> list[dict[str, Any]]:
    """Return a list of datasets as flat, lower-case mappings, which must have the key `needed`."""
    problem = f"{key} must be a list, each entry with a {needed}"
    require(isinstance(value, list) and all(isinstance(row, Mapping) for row in value), problem)
    entries = [{name.lower(): item for name, item in flatten(entry)} for entry in value]
    require(all(needed in entry for entry in entries), problem)
    return entries


def _number(key: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise UserError(f"{key} must be a number, not {value!r}") from None
    require(0 <= number < 1e15, f"{key} is out of range: {value}")
    return number
