"""The tools that are built on Trainer: how to tell their files apart, and their own defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tzopt.convert.keys import Keys


class Tool(NamedTuple):
    title: str
    signs: tuple[tuple[str, ...], ...] = ()
    """A file that has all the keys of one of these is this tool's."""
    defaults: Mapping[str, Any] = {}
    """Where they are not Trainer's."""
    renamed: Mapping[str, str] = {}
    """Its own names for some of Trainer's keys."""

    def key(self, trainers: str) -> str:
        return self.renamed.get(trainers, trainers)


TRANSFORMERS = Tool("transformers' Trainer")
AXOLOTL = Tool(
    "axolotl",
    (("base_model", "sequence_len"),),
    {"lr_scheduler": "cosine", "warmup_ratio": 0.03},
    {"optim": "optimizer", "lr_scheduler_type": "lr_scheduler", "num_train_epochs": "num_epochs"},
)
FACTORY = Tool("LLaMA-Factory", (("finetuning_type",), ("stage", "template")))
FACTORY_V1 = Tool("LLaMA-Factory's v1 trainer")
SWIFT = Tool(
    "ms-swift",
    (("model", "tuner_type"), ("model", "train_type"), ("model", "rlhf_type")),
    {"weight_decay": 0.1, "adam_beta2": 0.95, "lr_scheduler_type": "cosine"},
)
TRAINER_TOOLS = {
    "transformers": TRANSFORMERS,
    "axolotl": AXOLOTL,
    "llama-factory": FACTORY,
    "llama-factory-v1": FACTORY_V1,
    "ms-swift": SWIFT,
}


def recognise(args: Keys) -> Tool:
    for tool in TRAINER_TOOLS.values():
        if any(all(name in args for name in names) for names in tool.signs):
            return tool
    if "lr_scheduler_type" in args:
        return TRANSFORMERS
    if "model" in args and "train_dataset" in args:
        return FACTORY_V1
    names = ("base_model", *AXOLOTL.renamed.values())
    if "optim" in args or not (sign := next((name for name in names if name in args), None)):
        return TRANSFORMERS
    if sign != "base_model":  # which axolotl requires, so this is a guess
        message = f"`{sign}` is axolotl's name, so the result has axolotl's defaults"
        help = "for Trainer's, write `optim`, `lr_scheduler_type` and `num_train_epochs`"
        args.warn(sign, message, help)
    return AXOLOTL
