"""Outputs of the original programs, and the synthetic weights that produced them."""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.reference.synthetic_weights import synthesize

FOLDER = Path(os.environ.get("STEADYLOOP_REFERENCE", Path(__file__).parent / "reference")).resolve()


def weights(name):
    """The state dict of a manifest such as "inpainting/tsr"."""
    return synthesize(FOLDER / f"{name}.json", int((FOLDER / "seed.txt").read_text()))


def tensors(name):
    return load_file(FOLDER / f"{name}.safetensors")


def tap(model, *names):
    """A dict that the next forward pass fills with these modules' outputs."""
    outputs = {}
    for name in names:

        def keep(module, inputs, output, name=name):
            outputs[name] = output.clone() if torch.is_tensor(output) else output

        model.get_submodule(name).register_forward_hook(keep)
    return outputs
