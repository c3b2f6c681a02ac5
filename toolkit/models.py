"""Finding a trained model from what a user typed, and exporting it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from toolkit import checkpoints, files, run_folder
from toolkit.config import CONFIG_FILE, Config, RunConfig, saved_config, to_yaml
from toolkit.errors import UserError, require
from toolkit.weights import Weights, weights_of


@dataclass(frozen=True)
class SavedModel:
    """A verified checkpoint or exported folder: a config, and weights by name."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def recipe(self) -> str:
        return self.manifest["recipe"]

    def config(self, kind: type[Config]) -> Config:
        require(
            self.recipe == kind.recipe,
            f"{self.folder} is a model of the {self.recipe} recipe, not of {kind.recipe}",
        )
        return saved_config(kind, self.folder)

    def __contains__(self, name: str) -> bool:
        return f"{name}.safetensors" in self.manifest["files"]

    def weights(self, name: str) -> Weights:
        require(name in self, f"{self.folder} holds no {name} weights (recipe: {self.recipe})")
        return safetensors.torch.load_file(self.folder / f"{name}.safetensors")


def find_model(model: str | Path) -> SavedModel | Path:
    """Resolve a run folder, checkpoint, exported folder or Hub id.

    Any other existing file or folder comes back as a path, for the recipe to read as the
    original project's checkpoint.
    """
    path = Path(model).expanduser()
    if not path.exists():
        path = _download(str(model))
    if path.is_file() and checkpoints.manifest_of(path.parent):
        path = path.parent
    candidates = checkpoints.under(path) if path.is_dir() else []
    if not candidates:
        require(not (path / "run.json").exists(), f"the run {path} has no checkpoint yet")
        return path
    folder = candidates[0] if len(candidates) == 1 else checkpoints.best_or_newest(path)
    if folder is None:
        raise UserError(f"every checkpoint in {path} is damaged")
    return SavedModel(folder, checkpoints.verify(folder))


def tested_init(config: RunConfig) -> SavedModel | Path | None:
    """The model that a test takes from `init`. It brings its own settings, as a run would."""
    is_tested = config.mode == "test" and not run_folder.origin(config)
    return find_model(config.init) if config.init and is_tested else None


def is_hub_id(name: str) -> bool:
    """Whether a path that does not exist reads as `owner/name` rather than as a mistyped path."""
    owner = Path(name.partition("/")[0])
    is_file_name = name.lower().endswith((".pth", ".pt", ".ckpt", ".safetensors", ".txt"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not (owner.exists() or is_file_name)


def _download(name: str) -> Path:
    require(is_hub_id(name), f"the model {name} does not exist")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name))
    except Exception as error:  # The client's errors share no base class.
        cause = type(error).__name__
        raise UserError(
            f"{name} is not on this disk, and the Hub gave no such model ({cause})"
        ) from None


def export_folder(
    out: Path, config: RunConfig, modules: Mapping[str, nn.Module], card: str, step: int = 0
) -> None:
    """Write a self-contained model folder that `find_model` opens, from disk or from the Hub."""
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(is_free, f"{out} already exists; choose another name or remove it")
    # A published model should not name its author's folders.
    config = replace(config, data=None, val_data=None, init=None, cache_dir=RunConfig.cache_dir)
    try:
        with checkpoints.writing(out.absolute(), {"recipe": config.recipe, "step": step}) as folder:
            (folder / CONFIG_FILE).write_text(to_yaml(config), encoding="utf-8")
            for name, module in modules.items():
                safetensors.torch.save_file(weights_of(module), folder / f"{name}.safetensors")
        # Outside the manifest, because people edit their cards.
        files.write_text(out / "README.md", card)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None


def export_onnx(
    out: Path,
    module: nn.Module,
    examples: Sequence[Mapping[str, Tensor]],
    outputs: Sequence[str],
    dynamic_shapes: Any = None,
    tolerance: float = 1e-3,
) -> float:
    """Export on the first example, and keep the file only if onnxruntime agrees on all of them.

    Examples name the module's arguments, in order. Returns the largest difference, relative to
    outputs larger than 1.
    """
    require(not out.exists(), f"{out} already exists; choose another name or remove it")
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError:
        raise UserError("ONNX export needs the `export` extra: pip install '.[export]'") from None

    program = torch.onnx.export(
        module.eval(),
        tuple(examples[0].values()),
        input_names=list(examples[0]),
        output_names=list(outputs),
        dynamic_shapes=dynamic_shapes,
        verbose=False,
    )
    assert program is not None
    with files.atomic(out) as partial:
        program.save(partial, external_data=False)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        worst = max(_difference(module, session, example) for example in examples)
        require(
            worst <= tolerance,
            f"onnxruntime differs from PyTorch by {worst:.2g}; nothing was written",
        )
    return worst


@torch.no_grad()
def _difference(module: nn.Module, session: Any, example: Mapping[str, Tensor]) -> float:
    expected = module(*example.values())
    expected = [expected] if isinstance(expected, Tensor) else expected
    actual = session.run(None, {name: tensor.numpy() for name, tensor in example.items()})
    errors = [
        (torch.from_numpy(got) - wanted).abs().max() / wanted.abs().max().clamp(min=1)
        for got, wanted in zip(actual, expected, strict=True)
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()
