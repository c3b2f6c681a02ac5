"""A recipe that trains a tiny GPT-2, with a convolution beside it, to test FSDP with."""

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import toolkit
from toolkit import Run, RunConfig

TOKENS = list(torch.arange(96).reshape(12, 8) ** 2 % 31)


def train(config):
    with Run(config) as run:
        sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
        model.convolution = nn.Conv2d(2, 2, 3)
        run.performance.place(model)
        model, optimizer = run.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
        clock = run.resume(model=model, optimizer=optimizer)
        types, products = set(), set()
        for name, layer in model.named_modules():
            if name.endswith("c_fc"):
                layer.register_forward_hook(lambda *call: products.add(call[-1].dtype))
        for tokens in run.batches(TOKENS):
            logits = model(tokens, use_cache=False).logits
            loss = nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:])
            run.accelerator.backward(loss)
            types |= {logits.dtype, next(model.parameters()).grad.dtype}
            toolkit.step_optimizer(optimizer, run.accelerator, clip_norm=1.0)
            clock.tick()
            run.log({"loss": loss})
            run.save_if_due()
        assert (types, products) == ({torch.float32}, {run.performance.dtype})
    return model


if __name__ == "__main__":
    toolkit.launch(train, RunConfig)
