"""Reading what earlier releases stored. No other module knows that there were any.

Release 0.1.0 wrote format 1, and 0.2.0 wrote format 2. Each function takes stored content and
returns it in today's form, in memory. Content that is already current comes back unchanged.
"""

import re
from collections.abc import Collection
from typing import Any

# Every stored config has these keys, and a config that a user wrote hardly ever has them all.
_ALWAYS_STORED = {"init", "val_data", "schedule_steps", "threads", "cache_dir", "save_minutes"}
_SCHEDULE_KEYS = {"rate", "warmup", "decay", "floor", "every", "factor"}
_INPAINTING_RECIPES = ("ftr", "tsr", "ssu")
_RENAMED_IN_INPAINTING = {
    "sketches": "structure",
    "average": "ema_decay",
    "discriminator_rate": "discriminator_lr",
}

# What a missing key meant. A default may change later, so these must not be read from the classes.
# Format 1 lacks them all. Format 2 lacks some, and left the shared ones out at these values.
_SHARED = {
    "epochs": "null",
    "graphs": "true",
    "sync_batch_norm": "true",
    "timeout_minutes": "120.0",
}
_PHOTOS = {"built_in": "photos", "tile": "0"}
_AUGMENTATIONS = "perspective scale rotation optical clahe brightness contrast hue saturation value"
_BY_RECIPE: dict[str, dict[str, Any]] = {
    "tsr": _PHOTOS,
    "ssu": _PHOTOS,
    "ftr": {
        **_PHOTOS,
        "augment": dict.fromkeys(_AUGMENTATIONS.split(), "0.0"),
        "generator": {"factory": "null"},
    },
    "tracker": {
        "tracker": {
            **{"redetect": "false", "found_above": "0.8", "anchor": "0.0", "momentum": "0.0"},
            **{"appearance": "0.0", "score_offset": "0.0"},
        },
        "pairs": {"cache_crops": "false", "vanished": "0.0"},
    },
    "policy": {
        "network": {"last_action": "false", "last_reward": "false"},
        "auxiliary_weight": "1.0",
    },
}


def settings(values: dict[str, Any], recipe: str, fields: Collection[str] = ()) -> dict[str, Any]:
    """Migrate the content of a `config.yml`, whose scalars are text.

    The keys show the format, since a stored config may be copied anywhere and given to `-c`.

    Args:
        values: The file's content.
        recipe: The recipe that reads it.
        fields: The settings that the recipe has now.
    """
    obsolete = {"data_version"} & values.keys() - set(fields)
    if not values.keys() >= _ALWAYS_STORED or (values.keys() >= _SHARED.keys() and not obsolete):
        return values
    values = _with_lr({key: value for key, value in values.items() if key not in obsolete})
    if recipe in _INPAINTING_RECIPES:
        values = {_RENAMED_IN_INPAINTING.get(key, key): value for key, value in values.items()}
        # TSR counted epochs only while its steps were 0.
        tsr = values if recipe == "tsr" else values.get("stages", {}).get("tsr", {})
        if tsr.get("epochs") == "0" or tsr.get("steps", "0") != "0":
            tsr["epochs"] = "null"
    for stage in values.get("stages", {}).values() if recipe == "policy" else ():
        if "rate" in stage:
            stage["lr"] = stage.pop("rate")
    for key, old in (_SHARED | _BY_RECIPE.get(recipe, {})).items():
        values[key] = old | values.get(key, {}) if isinstance(old, dict) else values.get(key, old)
    return values


def _with_lr(value: Any) -> Any:
    """Return a copy in which every `Schedule`, at any depth, has `lr` in place of `rate`."""
    if isinstance(value, list):
        return [_with_lr(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {"rate": "lr"} if value.keys() >= _SCHEDULE_KEYS else {}
    return {renamed.get(key, key): _with_lr(item) for key, item in value.items()}


def has_other_fingerprints(record: dict[str, Any]) -> bool:
    """Tell from a record or a manifest whether the same files may now have another fingerprint.

    Formats 1 and 2 hashed the files' names and sizes, and listed and split them by other rules.
    """
    return record.get("format_version", 3) < 3


def lacks_checksum(manifest: dict[str, Any]) -> bool:
    """Tell whether a manifest is from format 1, which has checksums of the other files alone."""
    return manifest["format_version"] == 1 and "checksum" not in manifest


def record(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate a `run.json`. Format 1 did not record steps, and always handed its settings on."""
    return {"stepped": True, **content}


def result(row: dict[str, Any]) -> dict[str, Any]:
    """Migrate an entry of `results.json`. Formats 1 and 2 called every score a test."""
    is_own = bool(re.search(r"^the held-out strip|, seeds 0 to", str(row.get("data"))))
    is_named = not row.get("after_training") and "the validation part" not in str(row.get("data"))
    return {"split": "test" if is_own or is_named else "validation", **row}


def log_row(row: dict[str, Any]) -> dict[str, Any]:
    """Migrate a line of `metrics.jsonl`. Format 1 has `train/rate`, and format 2 both names."""
    return {"train/lr" if key == "train/rate" else key: value for key, value in row.items()}


def optimizer_state(saved: dict[str, Any], optimizer: Any) -> dict[str, Any]:
    """Migrate a state dict for `optimizer`. Policies kept Adam's moments in two flat tensors."""
    flat = saved.get("state", {}).get(0)
    if not isinstance(flat, dict) or flat.keys() != {"step", "mean", "square", "norm"}:
        return saved
    parameters = optimizer.param_groups[0]["params"]
    sizes = [parameter.numel() for parameter in parameters]
    pieces = zip(parameters, flat["mean"].split(sizes), flat["square"].split(sizes), strict=True)
    moments = [
        {"step": flat["step"], "exp_avg": mean.view_as(like), "exp_avg_sq": square.view_as(like)}
        for like, mean, square in pieces
    ]
    return {**optimizer.state_dict(), "state": dict(enumerate(moments))}
