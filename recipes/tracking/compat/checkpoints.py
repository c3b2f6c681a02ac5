"""Reading the original program's checkpoints, whose keys are this network's."""

from pathlib import Path

from torch import Tensor

from recipes.tracking.compat import coreml
from toolkit import require
from toolkit.checkpoint import Weights, read_weights_file


def read_weights(path: Path) -> Weights:
    """Read a bare state dict or a training checkpoint. Another network's gives an empty dict."""
    content = read_weights_file(path)
    state = content["state_dict"] if isinstance(content.get("state_dict"), dict) else content
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    weights = {key.removeprefix("module."): tensor for key, tensor in tensors.items()}
    return weights if any(key.startswith("connect_model.") for key in weights) else {}


def infer_architecture(path: Path) -> tuple[str, dict[str, int]]:
    """Return the preset and `model` settings that fit a published file, which has no config."""
    require(path.is_file(), f"{path} is not a run, a checkpoint or an exported model")
    if coreml.is_model(path):
        return "fear_xs", {}
    weights = read_weights(path)
    require(weights, f"{path} is not a SiamABC checkpoint")
    has_filtration = any("_dw.att." in key for key in weights)
    depth = sum("cls_tower" in key and key.endswith("running_mean") for key in weights)
    preset = "s_tiny" if any(".xif" in key for key in weights) else "s_small"
    return preset, {"head_filtration": has_filtration, "score_layers": max(depth, 1)}
