"""Fine-tune a causal language model with LoRA (Hu et al., 2022). Checkpoints hold only the adapter.

pip install '.[examples]'
accelerate launch examples/language_model.py                   # on Python's language reference
accelerate launch examples/language_model.py --data book.txt

It ends by writing the best adapter, which `PeftModel.from_pretrained(base, "RUN/adapter")` opens.
"""

from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithPadding

import toolkit
from toolkit import Evaluation, Run, RunConfig, Schedule, UserError, files, require


@dataclass
class Config(RunConfig):
    """Fine-tune a language model on a text file."""

    recipe = "language_model"
    steps: int = 200
    validate_every: int = 50
    model: str = "distilbert/distilgpt2"
    """A Hub id, or a folder."""
    length: int = 128
    """The most tokens in a sample. A longer paragraph is cut into several."""
    lora_rank: int = 8
    schedule: Schedule = field(default_factory=lambda: Schedule(1e-3, warmup=10, decay="cosine"))


def read_samples(path: str | None, tokenizer: Any, length: int) -> list[dict[str, list[int]]]:
    text = files.read_text(Path(path)) if path else "\n\n".join(topics.values())
    paragraphs = [paragraph.strip() for paragraph in text.split("\n\n")]
    rows = tokenizer(paragraphs, verbose=False)["input_ids"]
    pieces = (row[start : start + length] for row in rows for start in range(0, len(row), length))
    samples = [{"input_ids": piece} for piece in pieces if len(piece) > 1]
    require(samples, f"{path} has no text to learn from")
    return samples


def read_splits(config: Config, tokenizer: Any) -> tuple[list, list, list]:
    """Return the training, validation and test samples. One that is held out is not trained on."""
    training = read_samples(config.data, tokenizer, config.length)
    if config.val_data:
        validation = read_samples(config.val_data, tokenizer, config.length)
    else:
        _, held = files.hold_out(list(map(str, training)), share=0.05, most=32)
        validation = [training[index] for index in held]
    test = read_samples(config.test_data, tokenizer, config.length) if config.test_data else []
    held_out = set(map(str, validation + test))
    kept = [sample for sample in training if str(sample) not in held_out]
    require(kept, "every training sample is in the validation or test data too")
    toolkit.logger.info(f"{len(training) - len(kept):,} of {len(training):,} samples are held out")
    return kept, validation, test or validation


def summed_losses(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """For each sample, the cross-entropy of all its tokens but the first."""
    logits = model(**batch, use_cache=False).logits[:, :-1]
    targets = batch["input_ids"][:, 1:]
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return (losses.view_as(targets) * batch["attention_mask"][:, 1:]).sum(1)


def evaluate(model: nn.Module, samples: list, collate: Any, run: Run) -> Evaluation:
    records = {}
    with toolkit.evaluating(model) as network:
        for indices, batch in run.evaluation_batches(samples, batch_size=4, collate=collate):
            counts = batch["attention_mask"][:, 1:].sum(1)
            rows = zip(indices, summed_losses(network, batch) / counts, counts, strict=True)
            records |= {i: {"loss": loss, "tokens": count} for i, loss, count in rows}
    return Evaluation.gather(records, weight="tokens")


def train(config: Config) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.model, padding_side="right")
        base = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load {config.model}: {error}") from None
    longest = getattr(base.config, "max_position_embeddings", config.length)
    require(1 < config.length <= longest, f"length must be between 2 and {longest}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collate = DataCollatorWithPadding(tokenizer)
    training, validation, test = read_splits(config, tokenizer)

    data = {"data": toolkit.fingerprint(training), "val_data": toolkit.fingerprint(validation)}
    data |= {"test_data": toolkit.fingerprint(test)} if config.test_data else {}
    with Run(config, data=data, best="loss", better="lower") as run:
        model = get_peft_model(base, LoraConfig(r=config.lora_rank, task_type="CAUSAL_LM")).train()
        run.load_init(model=model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        model, optimizer = run.prepare(model, torch.optim.AdamW(trained))
        clock = run.resume(model=toolkit.trainable_only(model), optimizer=optimizer)

        for batch in run.batches(training, collate=collate):
            toolkit.set_learning_rate(optimizer, config.schedule(clock.step, run.schedule_steps))
            # Every token counts the same, whichever process or micro-batch it is in.
            count = batch["attention_mask"][:, 1:].sum()
            denominator, losses = toolkit.global_denominator(count, run.accelerator), []
            for part in toolkit.micro_batches(batch, run.accelerator, model):
                losses.append({"loss": summed_losses(model, part).sum() / denominator})
                run.accelerator.backward(losses[-1]["loss"])
            toolkit.step_optimizer(optimizer, run.accelerator, clip_norm=1.0)
            clock.tick()
            run.log(toolkit.mean_losses(losses))
            if run.validation_due:
                run.report("val", evaluate(model, validation, collate, run))
            run.save_if_due()

        for _ in run.checkpoints_to_test():
            run.record_test(evaluate(model, test, collate, run))
        if config.mode == "train" and toolkit.is_main_process():
            adapter = run.folder / "adapter"
            run.accelerator.unwrap_model(model).save_pretrained(
                adapter, save_embedding_layers=False
            )
            toolkit.logger.info(f"wrote {adapter}")


if __name__ == "__main__":
    toolkit.launch(train, Config)
