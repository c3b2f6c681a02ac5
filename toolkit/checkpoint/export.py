"""Exporting a trained model, as a self-contained folder or as ONNX."""

import os
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from toolkit import files
from toolkit.checkpoint import migrations, privacy
from toolkit.checkpoint.model_card import training_record, training_section
from toolkit.checkpoint.models import SavedModel
from toolkit.checkpoint.storage import MANIFEST, atomic_checkpoint, manifest_of
from toolkit.checkpoint.weights import copy_to_host, read_layout, to_safetensors, weights_of
from toolkit.config import settings
from toolkit.config.loading import CONFIG_FILE, to_yaml
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.errors import UserError, file_problems_as_user_errors, require

_CARD_FILE = "README.md"
_CARD_OF_ANY_RUN = """\
---
library_name: steadyloop
---

# A model of the {recipe} recipe

`config.yml` holds its settings, and these files its state dicts: {names}.
"""


def export_folder(
    out: Path,
    config: RunConfig,
    modules: Mapping[str, nn.Module],
    card: str,
    *,
    source: SavedModel | Path | None = None,
    keep: Collection[str] = (),
    overwrite: bool = False,
) -> None:
    """Write a self-contained model folder that `find_model` opens, from disk or from the Hub.

    Args:
        out: A new or empty folder.
        config: The model's settings. Those that hold free text, as a path does, are left out.
        modules: The networks, by the names of their files.
        card: The text of its README.md.
        source: What `find_model` gave for the weights. The card gains their step and scores.
        keep: The dotted keys of text settings, or groups of them, that the model needs.
        overwrite: Replace an earlier export.
    """
    with _model_folder(out, config.recipe, card, source, overwrite) as folder:
        text = privacy.text_settings(config)
        _write_settings(folder, yaml.safe_load(to_yaml(config)), text, keep)
        for name, module in modules.items():
            (folder / f"{name}.safetensors").write_bytes(to_safetensors(weights_of(module), None))


def export_run(
    model: SavedModel, out: Path, keep: Collection[str] = (), *, overwrite: bool = False
) -> None:
    """Export any recipe's model as `export_folder` does, without needing the recipe's code."""
    require(
        out.suffix.lower() != ".onnx",
        f"ONNX needs the code of the {model.recipe} recipe; name a folder, or call export_onnx",
    )
    stored = migrations.settings(settings.read_yaml(model.folder / CONFIG_FILE), model.recipe)
    values = privacy.with_numbers(stored)
    text = model.manifest.get("text_settings", privacy.stored_text_settings(values))
    for key in keep:
        is_known = any(f"{known}.".startswith(f"{key}.") for known, _ in settings.flatten(values))
        require(is_known, f"--keep {key} names no setting; those with text are {', '.join(text)}")
    paths = [path for path in sorted(model.folder.glob("*.safetensors")) if path.stem in model]
    require(paths, f"{model.folder} holds no weights; name the networks in run.resume")
    names = ", ".join(f"`{path.name}`" for path in paths)
    card = _CARD_OF_ANY_RUN.format(recipe=model.recipe, names=names)
    with _model_folder(out, model.recipe, card, model, overwrite) as folder:
        _write_settings(folder, values, text, keep)
        for path in paths:
            # Tied and sharded tensors are written whole. Unsaved frozen ones stay out.
            layout = {key: value for key, value in read_layout(path).items() if key == "frozen"}
            content = to_safetensors(copy_to_host(model.weights(path.stem)), layout)
            (folder / path.name).write_bytes(content)


def _write_settings(
    folder: Path, values: Mapping[str, Any], text: Collection[str], keep: Collection[str]
) -> None:
    public = privacy.public_settings(values, text, keep)
    content = yaml.safe_dump(public, sort_keys=False, default_flow_style=None, width=100)
    (folder / CONFIG_FILE).write_text(content, encoding="utf-8")


@contextmanager
def _model_folder(
    out: Path, recipe: str, card: str, source: SavedModel | Path | None, overwrite: bool
) -> Iterator[Path]:
    """Yield a folder to fill. It replaces `out` only once it is complete, with its card."""
    target, origin = Path(os.path.realpath(out)), getattr(source, "folder", source)
    require(
        not (isinstance(origin, Path) and origin.resolve().is_relative_to(target)),
        f"{out} already exists, and holds the model itself; choose another -o",
    )
    if not out.is_dir() or any(out.iterdir()):
        require(
            not out.exists() or _is_export(out),
            f"{out} already exists, and is not just an earlier export; choose another -o",
        )
        files.require_replaceable(out, overwrite)
    training = training_record(source)
    manifest = {"recipe": recipe, "step": training.get("step", 0), "training": training}
    manifest["text_settings"] = []  # What is left of them may be exported again.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
            with atomic_checkpoint(staged := Path(scratch, "new"), manifest) as folder:
                yield folder
            # The card stays out of the manifest, because people edit it.
            files.write_text(staged / _CARD_FILE, card + training_section(training))
            if target.exists():
                target.rename(Path(scratch, "old"))
            staged.rename(target)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from None


def _is_export(folder: Path) -> bool:
    """Tell whether `folder` is an exported model, with no files added to it."""
    manifest = manifest_of(folder)
    # Only a training checkpoint's manifest has a clock.
    if not manifest or "clock" in manifest:
        return False
    written = {*manifest.get("files", ()), MANIFEST, _CARD_FILE}
    return all(child.name in written for child in folder.iterdir())


def export_onnx(
    out: Path,
    module: nn.Module,
    examples: Sequence[Mapping[str, Tensor]],
    outputs: Sequence[str],
    dynamic_shapes: Any = None,
    tolerance: float = 1e-3,
    *,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    source: SavedModel | Path | None = None,
    overwrite: bool = False,
) -> float:
    """Export to ONNX, and keep the file only if onnxruntime agrees with PyTorch.

    Returns the largest difference, relative to outputs larger than 1.

    Args:
        out: The file to write.
        module: The network.
        examples: Its arguments by name, in order. The first is traced, and all are compared.
        outputs: Names for its results.
        dynamic_shapes: As for `torch.onnx.export`.
        tolerance: The largest difference to accept.
        dynamic_axes: In place of `dynamic_shapes`, to trace with TorchScript. That is much quicker
            where the network computes with its free sizes.
        source: What `find_model` gave for the weights. The file's description gives their scores.
        overwrite: Replace `out`.
    """
    require(not out.is_dir(), f"{out} is a folder; choose another -o")
    files.require_replaceable(out, overwrite)
    try:
        import onnx_ir
        import onnxruntime
        import onnxscript  # noqa: F401
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except ImportError:
        raise UserError("ONNX export needs the `export` extra: pip install '.[export]'") from None

    arguments = module.eval(), tuple(examples[0].values())
    names: dict[str, Any] = {"input_names": list(examples[0]), "output_names": list(outputs)}
    with file_problems_as_user_errors(), files.atomic(out) as partial:
        logger.info("converting the network to ONNX")
        if dynamic_axes:
            # The tracer warns of each size that it may fix. The comparison below shows if it did.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    *arguments, str(partial), dynamic_axes=dynamic_axes, dynamo=False, **names
                )
            model = onnx_ir.load(partial, "protobuf")
        else:
            program = torch.onnx.export(
                *arguments, dynamic_shapes=dynamic_shapes, verbose=False, **names
            )
            assert program is not None
            model = program.model
        # The exporter notes each node's stack trace, with the paths of the user's files.
        ClearMetadataAndDocStringPass()(model)
        model.doc_string = training_section(training_record(source))
        onnx_ir.save(model, partial, "protobuf")
        logger.info("comparing onnxruntime's results with PyTorch's")
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        worst = max(_difference(module, session, example) for example in examples)
        require(
            worst <= tolerance,
            f"onnxruntime differs from PyTorch by {worst:.2g}; nothing was written",
        )
    logger.info(f"onnxruntime agrees with PyTorch to {worst:.1g}")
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
