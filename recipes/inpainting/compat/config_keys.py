"""The keys of ZITS's `config.yml`. Each is honoured, named as having no effect, or refused."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit import RunConfig, UserError, logger, require
from toolkit.config import flatten, override, parse_value, read_yaml
from toolkit.data import open_photos

_RENAMED = {
    "seed": "seed",
    "train_flist": "data",
    "val_flist": "val_data",
    "test_mask_flist": "val_masks",
    "train_mask_flist": "masks.files",
    "batch_size": "batch_size",
    "save_interval": "save_every",
    "eval_interval": "validate_every",
    "log_interval": "log_every",
    "input_size": "val_size",
    "generator.ngf": "generator.width",
    "generator.n_blocks": "generator.blocks",
    "discriminator.ndf": "discriminator.width",
    "losses.l1.weight_known": "losses.known",
    "losses.l1.weight_missing": "losses.hole",
    "losses.adversarial.weight": "losses.adversarial",
    "losses.adversarial.gp_coef": "losses.r1",
    "losses.adversarial.mask_as_fake_target": "losses.fake_only_in_hole",
    "losses.feature_matching.weight": "losses.feature_matching",
    "losses.resnet_pl.weight": "losses.perceptual",
    "losses.resnet_pl.weights_path": "losses.perceptual_network",
    "optimizers.generator.lr": "schedule.lr",
    "optimizers.discriminator.lr": "discriminator_lr",
}
_RENAMED_FOR_FTR = {
    "train_line_path": "structure.wireframes",
    "transformer_ckpt_path": "stages.tsr.weights",
    "structure_upsample_path": "stages.ssu.weights",
    "gen_weights_path0": "stages.lama.weights",
    "rel_pos_num": "encoder.distances",
    "rezero_for_mpe": "encoder.rezero",
    "str_size": "transformer.size",
    "min_sigma": "structure.sigma",
    "max_sigma": "structure.sigma_512",
    "optimizers.warmup_steps": "encoder_warmup",
    "optimizers.decay_steps": "schedule.every",
    "optimizers.decay_rate": "schedule.factor",
}
_ONLY_FOR_FTR = (
    *_RENAMED_FOR_FTR,
    *("start_iters", "mix_iters", "turning_point"),
    *("use_mpe", "fix_256", "round", "dis_weights_path0"),
)
_NO_EFFECT = {
    "no_bar": "the bar adapts to a terminal or a log file",
    "verbose": "there is one level of output",
    "test_flist": "test with -m test --val_data",
    "gt_val_folder": "results are scored in memory",
    "eval_line_path": "validation finds lines in the known pixels alone",
    "sample_interval": "images come with each validation",
    "sample_size": "images come with each validation",
    "run_title": "name a run with --path",
    "generator.add_out_act": "ZITS's generator always ends in tanh",
}
# The original ignores or cannot run other values of these.
_FIXED = {
    "training_model.kind": "default",
    "generator.kind": "ffc_resnet",
    "generator.input_nc": 4,
    "generator.output_nc": 3,
    "generator.n_downsampling": 3,
    "discriminator.kind": "pix2pixhd_nlayer",
    "discriminator.input_nc": 3,
    "discriminator.n_layers": 4,
    "losses.perceptual.weight": 0,
    "losses.adversarial.kind": "r1",
    "losses.adversarial.allow_scale_mask": True,
    **{
        f"generator.{part}_conv_kwargs.{key}": value
        for part, ratio in (("init", 0), ("downsample", 0), ("resnet", 0.75))
        for key, value in (("ratio_gin", ratio), ("ratio_gout", ratio), ("enable_lfu", False))
    },
}
_TELLTALE_KEYS = (
    "max_iters",
    "train_flist",
    "eval_interval",
    "mask_rate",
    "optimizers.generator.lr",
)
_ADAMW_DECAY = 0.01


def is_zits_config(path: Path) -> bool:
    keys = (key for key, _ in flatten(read_yaml(path))) if path.is_file() else ()
    return any(key.lower() in _TELLTALE_KEYS for key in keys)


class _Keys:
    """The file's values, which are crossed off as they are read."""

    def __init__(self, path: Path) -> None:
        pairs = list(flatten(read_yaml(path)))
        self.spelling = {key.lower(): key for key, _ in pairs}
        self.left = {
            key.lower(): None if value in ("", "null", "~", "None") else value
            for key, value in pairs
        }

    def take(self, key: str, hint: Any, fallback: Any = None) -> Any:
        value = self.left.pop(key, None)
        return fallback if value is None else parse_value(hint, value, self.spelling[key])


def translate(path: Path, defaults: RunConfig, lama: bool, iteration: int = 0) -> dict[str, Any]:
    """Return settings to lay over the `lama` or `zits` preset, for a run at `iteration`."""
    keys = _Keys(path)
    try:
        values = _translate(keys, defaults, lama, iteration)
        _account_for_the_rest(keys, lama, path)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return values


def _translate(keys: _Keys, defaults: RunConfig, lama: bool, iteration: int) -> dict[str, Any]:
    values: dict[str, Any] = {"seed": 10, "batch_size": 8, "validate_every": 0}
    values |= {} if lama else {"structure.sigma": 2.0, "structure.sigma_512": 2.5}
    renamed = _RENAMED if lama else _RENAMED | _RENAMED_FOR_FTR
    for old, new in renamed.items():
        if (value := keys.left.pop(old, None)) is not None:
            try:
                override(defaults, {new: value})
            except UserError as error:
                raise UserError(str(error).replace(new, keys.spelling[old], 1)) from None
            values[new] = value

    start = 0 if lama else keys.take("start_iters", int, 0)
    values["steps"] = max(keys.take("max_iters", int, 1_000_000) - start, 0)
    values["init_step"] = max(iteration - start, 0)
    values["precision"] = {True: "auto", False: "fp32"}.get(keys.take("amp", bool))
    rates = keys.left.pop("mask_rate", None)
    if len(values.get("masks.files", ())) == 2:
        values["masks.shares"] = mask_shares(rates or (0.4, 0.8, 1), "MASK_RATE")
    elif rates:
        keys.left["mask_rate"] = rates
    decays = {"generator": "weight_decay", "discriminator": "discriminator_weight_decay"}
    for network, decay in decays.items():
        kind = keys.take(f"optimizers.{network}.kind", str, "adam").lower()
        require(kind in ("adam", "adamw"), f"optimizers.{network}.kind must be adam or adamw")
        values[decay] = _ADAMW_DECAY * (kind == "adamw")
    if lama:
        # For LaMa, INPUT_SIZE is the training size too.
        return values | {"size": values.get("val_size")}
    return values | _ftr_settings(keys, defaults, values, start)


def _ftr_settings(
    keys: _Keys, defaults: RunConfig, values: dict[str, Any], start: int
) -> dict[str, Any]:
    added: dict[str, Any] = {}
    for old, new in (("mix_iters", "mix_start"), ("turning_point", "mix_end")):
        if (step := keys.take(old, int)) is not None:
            added[new] = max(step - start, 0)
    if not keys.take("use_mpe", bool, True):
        added["encoder.distances"] = 0
    if "stages.lama.weights" in values:
        added["stages.lama.discriminator"] = keys.take("dis_weights_path0", str)
    if keys.take("fix_256", bool, False):
        return added
    # The original counts cycles per epoch. The period must be long enough to visit each size.
    rounds = max(keys.take("round", int, 1), 1)
    photos = len(open_photos(values["data"], defaults.cache)) if "data" in values else 0
    batch_size = max(parse_value(int, values["batch_size"], "BATCH_SIZE"), 1)
    period = max(math.ceil(photos / batch_size / rounds), 66)
    return added | {"max_size": 512, "size_period": period}


def _account_for_the_rest(keys: _Keys, lama: bool, path: Path) -> None:
    reasons = {
        **_NO_EFFECT,
        "mask_rate": "it needs two lists in TRAIN_MASK_FLIST",
        "round": "fix_256 is set",
        "dis_weights_path0": "gen_weights_path0 is not set",
        **dict.fromkeys(_ONLY_FOR_FTR if lama else (), "LaMa is trained alone"),
    }
    idle: dict[str, list[str]] = {}
    for key, value in keys.left.items():
        name = keys.spelling[key]
        if key in _FIXED:
            fixed = _FIXED[key]
            is_reference = str(value).startswith("${")  # This is how LaMa repeats another key.
            hint = float if type(fixed) is int else type(fixed)
            is_allowed = is_reference or parse_value(hint, value, name) == fixed
            require(is_allowed, f"{name} can only be {fixed}")
        else:
            require(key in reasons, f"{name} is not one of ZITS's keys")
            idle.setdefault(reasons[key], []).append(name)
    if idle:
        listed = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in idle.items())
        logger.warning(f"these keys in {path} have no effect: {listed}")


def mask_shares(rates: Sequence[Any], name: str) -> list[float]:
    """Convert ZITS's cumulative rates to the share of each kind of mask."""
    try:
        ends = [float(rate) for rate in rates]
    except (TypeError, ValueError):
        ends = []
    require(
        len(ends) == 3 and 0 <= ends[0] <= ends[1] <= ends[2] == 1,
        f"{name} must be three rising numbers that end in 1, such as [0.4, 0.8, 1.0]",
    )
    return [round(high - low, 9) for low, high in zip([0, *ends], ends, strict=False)]
