"""The keys of the original project's YAML files and command lines, translated to this recipe's.

`base` is always the recipe's `Config`. It is typed `Any`, because config.py imports this module.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit import UserError, logger, require
from toolkit.config import apply_layers, as_plain, flatten, parse_value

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
_LIST_SETTINGS = {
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
_PERTURBATIONS = {"gumbel": True, "none": False}
_IS_SPARSE = {
    "proj_name": {"AdaSeg3D": True, "UNETR3D": False},
    "enc_arch": {"VisionTransformerTokenPruningV1": True, "ViTBackbone": False},
}
# These presets hold what the original's code fixes for each `dataset`.
_PRESETS = {"btcv": "btcv", "msd_brats": "brats"}
_TRAINING_CASES = {"btcv": 18, "brats": 387}
_LABEL_KEYS = ("channels", "labels", "regions", "key_labels", "fold", "cross_entropy")
_UNSET = ("", "null", "~", None)
_GROUPS = ("model", "preprocessing", "augmentation", "inference", "schedule")


def translate_original_keys(values: Mapping[str, Any], base: Any) -> dict[str, Any]:
    """Replace the original's keys in `values` with this recipe's. Other keys pass through."""
    # Each step below pops the keys that it translates.
    pending = {key.lower(): value for key, value in values.items()}
    is_whole_file = not pending.keys().isdisjoint(_IS_SPARSE)
    if is_whole_file:
        pending = {key: value for key, value in pending.items() if value not in _UNSET}

    result: dict[str, Any] = {}
    if "dataset" in pending:
        base = apply_layers(type(base)(), _choose(pending, "dataset", _PRESETS), {})
        result |= {key: getattr(base, key) for key in (*_LABEL_KEYS, *_GROUPS)}
    result |= {new: pending.pop(old) for old, new in _RENAMED.items() if old in pending}
    current = dict(flatten(as_plain(base)))
    for new, old_keys in _LIST_SETTINGS.items():
        if not pending.keys().isdisjoint(old_keys):
            defaults = current[new] or [1] * len(old_keys)
            result[new] = list(map(pending.pop, old_keys, defaults))
    if "data_path" in pending or "json_list" in pending:
        data = Path(base.data or "")
        folder, name = (data.parent, data.name) if data.suffix == ".json" else (data, "")
        result["data"] = str(Path(pending.pop("data_path", folder), pending.pop("json_list", name)))
    result |= _architecture(pending, base)
    if "epochs" in pending and not is_whole_file:
        # The original's epochs come with its batch size and dataset. Others are the shared setting.
        is_original = "batch_size" in pending and _training_cases(base)
        if pending["epochs"] in _UNSET or not is_original:
            result["epochs"] = pending.pop("epochs")
    result |= _budget(pending, base)

    if is_whole_file:
        unused = [key for key in pending if key.partition(".")[0] not in vars(base)]
        if unused:
            logger.warning(f"these keys of the original have no use here: {', '.join(unused)}")
        pending = {key: value for key, value in pending.items() if key not in unused}
    return result | {key: value for key, value in values.items() if key.lower() in pending}


def _architecture(pending: dict[str, Any], base: Any) -> dict[str, Any]:
    """Translate the keys that choose the networks."""
    result: dict[str, Any] = {}
    are_sparse = [_choose(pending, key, _IS_SPARSE[key]) for key in _IS_SPARSE if key in pending]
    if not all(are_sparse):
        result["model.prune_ratio"] = 0
    if "tp_loc" in pending:
        result["model.prune_after"] = str(pending.pop("tp_loc")).split("-")
    if "perturbation" in pending:
        result["model.gumbel_noise"] = _choose(pending, "perturbation", _PERTURBATIONS)
    if "dec_arch" in pending:
        result["model.decoder"] = _choose(pending, "dec_arch", _DECODERS)
    if "patch_size" in pending:
        patch = 16 if result.get("model.decoder", base.model.decoder) == "patch16" else 8
        advice = f"patch_size must be {patch} for this decoder; choose another with dec_arch"
        require(_number(pending, "patch_size") == patch, advice)
    # Unsupported variants are found by value, since not all of their keys are documented.
    for key, value in pending.items():
        is_omitted = value in ("FusionNetV2", "CompletionNet", "AttPredictor", "PatchEmbed2P1D")
        require(not is_omitted, f"{key}: the original's {value} is not supported")
    return result


def _training_cases(base: Any) -> int | None:
    """Return the cases in the original's epoch. Its datasets are recognised by their labels."""
    for name, count in _TRAINING_CASES.items():
        if apply_layers(type(base)(), name, {}).labels == base.labels:
            return count
    return None


def _budget(pending: dict[str, Any], base: Any) -> dict[str, Any]:
    """Translate the batch, which the original counts in volumes, and its `lr` and epochs."""
    if pending.keys().isdisjoint(("lr", "num_samples", *_IN_EPOCHS)):
        return {}
    require(
        "batch_size" in pending,
        "the original's lr, num_samples and epochs depend on its batch_size; give that beside "
        "them, or use schedule.lr, batch_size and steps",
    )
    volumes = _number(pending, "batch_size")
    require(volumes >= 1, f"batch_size must be at least 1, not {volumes:g}")
    crops = _number(pending, "num_samples") if "num_samples" in pending else 1
    result: dict[str, Any] = {"batch_size": round(volumes * crops)}
    if "lr" in pending:
        result["schedule.lr"] = _number(pending, "lr") * volumes / 256
    cases = _training_cases(base)
    for old in _IN_EPOCHS.keys() & pending.keys():
        if not cases:
            raise UserError(f"{old} needs the key dataset beside it; or use {_IN_EPOCHS[old]}")
        result[_IN_EPOCHS[old]] = round(_number(pending, old) * math.ceil(cases / volumes))
    return result


def _choose(pending: dict[str, Any], key: str, meanings: Mapping[str, Any]) -> Any:
    """Pop `key`, and return the meaning of its value, in any letter case."""
    value = pending.pop(key)
    for name, meaning in meanings.items():
        if name.lower() == str(value).lower():
            return meaning
    raise UserError(f"{key} must be one of {', '.join(meanings)}, not {value!r}")


def _number(pending: dict[str, Any], key: str) -> float:
    return parse_value(float, pending.pop(key), key)
