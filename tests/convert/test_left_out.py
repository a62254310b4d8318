"""`convert` says whose file it read, and names each key that it leaves out and that may matter."""

import pytest
from converting import convert

START = "learning_rate: 1e-4\nlr_scheduler_type: cosine\n"
REPORTED = """\
vision_tower_lr: 2e-6
embedding_learning_rate: 1e-5
headLearningRate: 1e-3
ENCODER-LR: 0
min_lr: 1e-6
warmup_iters: 200
decay_lr: false
layerwise_decay: 0.9
optimizer: lamb
beta2: 0.95
adam_eps: 1e-6
epsilon: 1e-6
momentum: 0.9
grad_clip: 0
clip_grad_norm: null
grad_accum: 8
global_batch_size: 512
max_iters: 9000
use_ema: true
freeze_encoder: true
defaults: [base]
plugins: [integrations.grokfast.GrokfastPlugin]
adapter: {rank: 8, lr_multiplier: 4}
towers: [{name: a, weight_decay: 0.3}]
"""
PASSED_OVER = """\
vit_lr: null
freeze_encoder: false
use_ema: false
beta: 0.1
epsilon: 0.2
clip_model: small
layer_norm_eps: 1e-5
gradient_checkpointing: true
eval_accumulation_steps: 4
profiler: {warmup_steps: 3}
offload_optimizer: true
galore_rank: 16
loraplus_lr_embedding: 1e-6
lora_alpha: 16
schema: chat
plugins: [integrations.liger.LigerPlugin]
"""


def test_each_key_that_may_bear_on_the_optimizer_is_reported_at_its_line():
    converted = convert(START + REPORTED)
    lines = range(3, 3 + REPORTED.count("\n"))
    assert converted.found == [(line, "inexact") for line in lines]
    assert "# Line 25: `adapter.lr_multiplier` is left out" in converted.text


def test_other_keys_are_passed_over():
    assert convert(START + PASSED_OVER) == convert(START)


@pytest.mark.parametrize(
    ("keys", "tool", "option"),
    [
        ("output_dir: a", "transformers' Trainer", "transformers"),
        ("base_model: a\nsequence_len: 9\noptim: sgd", "axolotl", "axolotl"),
        ("finetuning_type: lora", "LLaMA-Factory", "llama-factory"),
        ("model: a\ntrain_dataset: b", "LLaMA-Factory's v1 trainer", "llama-factory-v1"),
        ("model: a\ntrain_type: full", "ms-swift", "ms-swift"),
    ],
)
def test_the_tool_is_named_and_can_be_chosen(keys, tool, option):
    told = convert(f"learning_rate: 1e-4\n{keys}", "--from", "trainer")
    assert told.text.splitlines()[0].endswith(f"read as a file for {tool}.")
    assert f"note: read as a file for {tool}," in told.stderr
    assert convert("learning_rate: 1e-4", "--from", option).config == told.config


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("optimizer: {_component_: torch.optim.AdamW, lr: 3e-4}", "`optimizer.lr`"),
        ("lr: 1e-4", "`lr`"),
        ("training: {learning_rate: 1e-4}", "`training.learning_rate`"),
    ],
)
def test_a_file_whose_rate_is_elsewhere_is_refused(line, named):
    converted = convert(f"gradient_accumulation_steps: 4\n{line}")
    assert (converted.status, converted.found) == (1, [(2, "wrong-format")])
    assert named in converted.stderr
