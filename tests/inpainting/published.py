"""Files laid out as ZITS and LaMa publish them, with the references' synthetic weights."""

import re
from functools import cache
from pathlib import Path

import torch

from tests import references
from tests.harness import Trap

# Enough of each repeated block to have the layout, and few enough to be quick.
_BLOCKS = {"middle": 1, "blocks": 2}


@cache
def weights(name):
    full = references.weights(f"inpainting/{name}")
    numbered = {key: re.match(r"(middle|blocks)\.(\d+)", key) for key in full}
    return {key: full[key] for key, at in numbered.items() if not at or int(at[2]) < _BLOCKS[at[1]]}


def lama_weights(blocks):
    """big-lama's generator with fewer blocks; nine would be LaMa-Fourier's."""
    kept = {}
    for key, tensor in weights("big_lama_generator").items():
        _, index, rest = key.split(".", 2)
        if not 5 + blocks <= int(index) < 23:
            kept[f"model.{int(index) - (18 - blocks) * (int(index) > 22)}.{rest}"] = tensor
    return kept


def adam_state(state_dict, step):
    parameters = [
        one for key, one in state_dict.items() if "running" not in key and "tracked" not in key
    ]
    moments = [{"step": step, "exp_avg": 0 * one, "exp_avg_sq": 0 * one + 1} for one in parameters]
    return {
        "state": dict(enumerate(moments)),
        "param_groups": [{"params": list(range(len(moments)))}],
    }


def save(path, content, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path, **options)
    return str(path)


def big_lama(folder, blocks=1):
    state = {f"generator.{key}": one for key, one in lama_weights(blocks).items()}
    state |= {f"discriminator.{key}": one for key, one in weights("big_lama_discriminator").items()}
    state["loss_resnet_pl.impl.conv1.weight"] = torch.zeros(1)
    save(Path(folder, "models/best.ckpt"), {"state_dict": state, "callbacks": {Trap: Trap()}})
    return folder


def zits_lama(folder, iteration):
    """What the original writes while it trains LaMa."""
    for name, role in (("gen", "generator"), ("dis", "discriminator")):
        state = weights("lama_generator" if name == "gen" else role)
        content = {role: state, "optimizer": adam_state(state, iteration)}
        counter = {"iteration": iteration} if name == "gen" else {}
        save(Path(folder, f"InpaintingModel_{name}.pth"), content | counter)
    return str(Path(folder, "InpaintingModel_gen.pth"))


def zits_release(folder):
    """The published files: a generator in a folder of its own, and its companions above it."""
    save(Path(folder, "best_transformer_places2.pth"), {"model": weights("tsr"), "iterations": 9})
    old_format = {"_use_new_zipfile_serialization": False}
    save(Path(folder, "StructureUpsampling.pth"), {"model": weights("ssu")}, **old_format)
    content = {"generator": weights("ftr_generator"), "str_encoder": weights("structure_encoder")}
    return save(
        Path(folder, "zits_places2/InpaintingModel_best_gen.pth"), {**content, "best_fid": 1.0}
    )
