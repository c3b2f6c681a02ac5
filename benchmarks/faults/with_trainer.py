"""A stock script for the transformers `Trainer`, unless `--fault` plants a mistake."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
for flag in ("--fault", "--out"):
    parser.add_argument(flag)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
set_seed(0)
texts = [{"input_ids": ids} for ids in torch.randint(1, 50, (64, 12))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=1, n_head=2))
generator = torch.Generator().manual_seed(0)


def collate(samples):
    ids = torch.stack([sample["input_ids"] for sample in samples])
    if args.fault == "collator":
        ids = ids * (torch.rand(ids.shape, generator=generator) > 0.1)
    return {"input_ids": ids, "labels": ids}


settings = TrainingArguments(
    args.out,
    num_train_epochs=3,
    save_steps=5,
    ignore_data_skip=args.fault == "ignore_data_skip",
    save_only_model=args.fault == "save_only_model",
)
Trainer(model, settings, collate, texts).train(resume_from_checkpoint=args.resume)
