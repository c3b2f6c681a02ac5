"""The examples that use timm and transformers, on tiny models with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.harness import Fault, assert_same_weights, final_weights, metrics, results, run_script
from toolkit.checkpoint import find_model

pytestmark = pytest.mark.slow
SENTENCES = ["one two three", "four five six seven eight", "nine ten nine ten nine ten nine"]


def test_the_classifier_learns_a_folder_of_classes_and_resumes_exactly():
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path("photos", name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(100, size=(24, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    command = [
        *("examples/image_classification.py", "--data", "photos", "--model", "test_resnet"),
        *("--pretrained", "false", "--size", 32, "--batch_size", 8, "--lr", 0.01),
        *("--steps", 40, "--save_every", 30, "--threads", 1),
    ]
    whole = run_script(*command, "--path", "whole", "--image", "photos/red/0.png").succeeded()
    assert "photos/red/0.png: red" in whole.output
    assert json.loads(Path("whole/classes.json").read_text()) == ["blue", "green", "red"]
    run_script(*command, "--path", "killed", fault=Fault(32))
    assert "resuming at step 30" in run_script(*command, "--path", "killed").succeeded().output
    assert_same_weights("killed", "whole")
    assert (results("whole")[0]["accuracy"], results("whole")[0]["num_tasks_evaled"]) == (1, 6)


def save_tiny_language_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = dict.fromkeys(["<end>", *" ".join(SENTENCES).split()])
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(words), **sizes, **ends)).save_pretrained(folder)


def test_the_language_model_learns_and_saves_only_its_adapter():
    from examples.language_model import Config, train
    from toolkit import UserError, load_config

    save_tiny_language_model("tiny")
    Path("text.txt").write_text("\n\n".join(SENTENCES * 7), "utf-8-sig", newline="\r\n")
    Path("starts.txt").write_text("one two\n\nfour five six\n\nnine ten nine ten")
    settings = {"model": "tiny", "data": "text.txt", "val_data": "starts.txt", "length": 8}
    with pytest.raises(UserError, match="every training sample is in the validation or test"):
        train(load_config(Config, path="run", test_data="text.txt", **settings))
    settings |= {"steps": 40, "validate_every": 2, "lr": 0.03, "accumulate": 2, "threads": 1}
    train(load_config(Config, path="run", **settings))

    (result,) = results("run")
    assert [task["tokens"] for task in result["tasks"]] == [1, 2, 3]
    assert result["loss"] < 0.6 * metrics("run")[0]["val/loss"]
    assert [key.split(".")[-3] for key in final_weights("run")] == ["lora_A", "lora_B"]

    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny"), "run/adapter")
    best = find_model("run").weights("model")
    assert all(opened.state_dict()[key].equal(tensor) for key, tensor in best.items())
