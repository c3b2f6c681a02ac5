"""The FSDP profile's settings, through Accelerate's own FSDP2 code, on CPU processes."""

import os

import pytest
import torch
import yaml
from accelerate import Accelerator
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

from tests.harness import ROOT, in_processes, metrics
from toolkit import RunConfig, newest_checkpoint
from toolkit.checkpoint import find_model
from toolkit.distributed import accelerator


def train(path, steps):
    from tests.toolkit.checkpoint import transformer

    return transformer.train(RunConfig(path=path, steps=steps, log_every=1, precision="bf16"))


def sharding_accelerator(**options):
    """Do for the CPU what Accelerate does for GPUs."""
    made = Accelerator(**options)
    made.state.distributed_type = DistributedType.FSDP
    made.state.fsdp_plugin = FullyShardedDataParallelPlugin()
    made.state.fsdp_plugin.set_mixed_precision(options["mixed_precision"])
    return made


def train_sharded():
    profile = yaml.safe_load((ROOT / "accelerate_configs/fsdp.yaml").read_text())
    os.environ |= {key.upper(): str(value) for key, value in profile["fsdp_config"].items()}
    accelerator.Accelerator = sharding_accelerator
    train("straight", 4)
    train("resumed", 2)
    return [type(block).__name__ for block in train("resumed", 4).transformer.h]


@pytest.mark.slow
def test_a_transformer_in_bf16_is_sharded_by_block_and_resumes():
    assert in_processes(2, train_sharded).succeeded().values[0] == ["FSDPGPT2Block"] * 2
    assert len(list(newest_checkpoint("resumed").glob("shards/*.safetensors"))) == 2
    resumed, straight = (find_model(path).weights("model") for path in ("resumed", "straight"))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
    train("resumed", 6)
    train("whole", 6)
    sharded, whole = ([row["train/loss"] for row in metrics(path)] for path in ("resumed", "whole"))
    assert sharded == pytest.approx(whole, rel=1e-2)
    assert whole[-1] < 0.9 * whole[0]
