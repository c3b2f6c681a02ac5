"""Exporting a trained model, as a self-contained folder or as ONNX."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from toolkit import files
from toolkit.checkpoint.storage import atomic_checkpoint
from toolkit.checkpoint.weights import weights_of
from toolkit.config.loading import CONFIG_FILE, to_yaml
from toolkit.config.run_config import RunConfig
from toolkit.console import logger
from toolkit.errors import (
    UserError,
    file_problems_as_user_errors,
    require,
    require_no_dangling_link,
)


def export_folder(
    out: Path, config: RunConfig, modules: Mapping[str, nn.Module], card: str, step: int = 0
) -> None:
    """Write a self-contained model folder that `find_model` opens, from disk or from the Hub.

    Args:
        out: A new or empty folder.
        config: The model's settings. Paths of data are left out.
        modules: The networks, by the names of their files.
        card: The text of its README.md.
        step: How many steps it was trained for.
    """
    require_no_dangling_link(out)
    is_free = not out.exists() or (out.is_dir() and not any(out.iterdir()))
    require(is_free, f"{out} already exists; choose another name or remove it")
    # A published model should not name its author's folders.
    config = replace(config, data=None, val_data=None, init=None, cache_dir=RunConfig.cache_dir)
    try:
        with atomic_checkpoint(out.absolute(), {"recipe": config.recipe, "step": step}) as folder:
            (folder / CONFIG_FILE).write_text(to_yaml(config), encoding="utf-8")
            for name, module in modules.items():
                # `save_file` would leave a file that only its owner may read.
                content = safetensors.torch.save(weights_of(module))
                (folder / f"{name}.safetensors").write_bytes(content)
        # The card stays out of the manifest, because people edit it.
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
    """Export to ONNX, and keep the file only if onnxruntime agrees with PyTorch.

    Returns the largest difference, relative to outputs larger than 1.

    Args:
        out: A new file.
        module: The network.
        examples: Its arguments by name, in order. The first is traced, and all are compared.
        outputs: Names for its results.
        dynamic_shapes: As for `torch.onnx.export`.
        tolerance: The largest difference to accept.
    """
    require_no_dangling_link(out)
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
    with file_problems_as_user_errors(), files.atomic(out) as partial:
        program.save(partial, external_data=False)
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
