"""Fine-tune google-t5/t5-small under Hugging Face's Trainer, from a config.

It learns to spell numbers out. With --compare, it trains again with transformers' own Adafactor,
and fails unless the losses agree to 1e-4. Both runs are then in float64: this training magnifies a
rounding error about a million times in 20 steps, so in float32 only identical arithmetic agrees.

python examples/finetune_t5.py [--compare]
"""

from __future__ import annotations

import argparse
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.optimization import Adafactor, get_constant_schedule

import tzopt

MODEL, STEPS, BATCH = "google-t5/t5-small", 20, 8
CONFIG = Path(__file__).parents[1] / "configs/t5_finetune.config"
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def examples(tokenizer: Any) -> list[dict[str, list[int]]]:
    rng = random.Random(0)
    numbers = [rng.choices(range(10), k=4) for _ in range(STEPS * BATCH)]
    return [
        tokenizer(
            "spell: " + " ".join(map(str, digits)), text_target=" ".join(DIGITS[d] for d in digits)
        )
        for digits in numbers
    ]


def with_tzopt(model: torch.nn.Module, **arguments: Any) -> transformers.Trainer:
    return tzopt.Trainer(model, optimizer_config=CONFIG, **arguments)


def with_transformers(model: torch.nn.Module, **arguments: Any) -> transformers.Trainer:
    optimizer = Adafactor(model.parameters(), lr=1e-3, scale_parameter=False, relative_step=False)
    optimizers = optimizer, get_constant_schedule(optimizer)
    return transformers.Trainer(model, optimizers=optimizers, **arguments)


def losses(make_trainer: Callable[..., transformers.Trainer], dtype: torch.dtype) -> list[float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.T5ForConditionalGeneration.from_pretrained(MODEL, dtype=dtype)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            max_grad_norm=0,  # the recipe does not clip
            logging_steps=1,
            save_strategy="no",
        )
        trainer = make_trainer(
            model,
            args=arguments,
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=examples(tokenizer),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune t5-small from a config.")
    parser.add_argument("--compare", action="store_true", help="against transformers' Adafactor")
    compare = parser.parse_args().compare
    dtype = torch.float64 if compare else torch.float32
    ours = losses(with_tzopt, dtype)
    print(f"loss {ours[0]:.4f} at the first step, {ours[-1]:.4f} at the last")
    if compare:
        theirs = losses(with_transformers, dtype)
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        print(f"largest difference from transformers' Adafactor in {STEPS} steps: {gap:.1e}")
        sys.exit(gap > 1e-4)
