"""Saving only what trains, tied weights, and weights that FSDP2 has sharded."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from toolkit import (
    Evaluation,
    Run,
    RunConfig,
    UserError,
    evaluating,
    load_config,
    micro_batches,
    newest_checkpoint,
    step_optimizer,
    trainable_only,
)
from toolkit.checkpoint import find_model

TOKENS = list(torch.arange(36).reshape(12, 3) % 7)


class Language(nn.Module):
    """With sizes that the processes share unevenly, down to shards that are empty."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 5), nn.Linear(5, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.adapter = nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 5))
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, tokens):
        features = self.embedding(tokens)
        logits = self.head(features + self.scale * self.adapter(features))
        return nn.functional.cross_entropy(logits.mT, tokens.roll(1, 1))


def train(path, steps, shard=False, lora=False, edit=None, **values):
    config = load_config(RunConfig, path=path, steps=steps, batch_size=12, threads=1, **values)
    with Run(config) as run:
        model = Language()
        run.load_init(model=model)
        model.embedding.requires_grad_(not lora)
        if edit:
            edit(model)
        if shard:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (run.accelerator.num_processes,))
            fully_shard(model.adapter, mesh=mesh)
            fully_shard(model, mesh=mesh)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters(), 0.05))
        clock = run.resume(model=trainable_only(model) if lora else model, optimizer=optimizer)
        for batch in run.batches(TOKENS):
            for part in micro_batches(batch, run.accelerator, model):
                run.accelerator.backward(model(part))
            norm = step_optimizer(optimizer, run.accelerator, clip_norm=0.5)
            clock.tick()
            run.log({"norm": norm})
            run.save_if_due()
        for _ in run.checkpoints_to_test():
            with evaluating(model) as network:
                batches = run.evaluation_batches(TOKENS[:5])
                records = {index: {"loss": network(batch)} for (index,), batch in batches}
            run.record_test(Evaluation.gather(records))


def weights(path):
    return find_model(path).weights("model")


def saved_keys(path):
    return set(load_file(newest_checkpoint(path) / "model.safetensors"))


def test_tied_weights_are_saved_once_and_read_under_both_names():
    train("straight", 4)
    train("run", 2)
    train("run", 4)
    assert saved_keys("run") == set(Language().state_dict()) - {"head.weight"}
    assert set(weights("run")) == set(Language().state_dict())
    torch.testing.assert_close(weights("run"), weights("straight"), rtol=0, atol=0)


def test_init_takes_a_file_that_has_a_tied_weight_once():
    source = Language().state_dict()
    torch.save({key: source[key] for key in source if key != "head.weight"}, "base.pt")
    train("run", 0, init="base.pt", seed=1)
    torch.testing.assert_close(weights("run"), dict(source), rtol=0, atol=0)


def test_only_what_trains_is_saved_and_the_base_is_checked():
    train("straight", 4, lora=True)
    train("run", 2, lora=True)
    with pytest.raises(UserError, match=r"the frozen embedding\.weight is not"):
        train("run", 4, lora=True, edit=lambda model: model.head.weight[3, 2].add_(1e-6))
    train("run", 4, lora=True)
    assert {key.split(".")[0] for key in saved_keys("run")} == {"adapter", "scale"}
    torch.testing.assert_close(weights("run"), weights("straight"), rtol=0, atol=0)


def test_a_frozen_weight_that_changes_is_saved():
    with Run(load_config(RunConfig, path="run")) as run:
        model = nn.Linear(2, 2).requires_grad_(False)
        run.resume(model=trainable_only(model))
        model.bias.data += 1
        run.save()
    assert saved_keys("run") == {"bias"}
