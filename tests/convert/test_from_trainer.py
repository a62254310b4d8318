"""A converted Trainer file trains as Trainer does."""

import json
import math

import peft.optimizers
import pytest
import torch
import transformers
import yaml
from converting import convert
from torch import nn
from transformers import TrainingArguments

import tzopt
from tzopt.cli import main

IN_THREES = {"gradient_accumulation_kwargs": {"num_steps": 3}}
ACCELERATOR = f"accelerator_config: {IN_THREES}"


class Model(nn.Module):
    """It has weights on which Trainer's exemptions from decay and a plain `no_decay` disagree."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.ln, self.final_norm = nn.Linear(4, 4), nn.LayerNorm(4), nn.RMSNorm(4)
        self.groups, self.position_bias = nn.GroupNorm(1, 4), nn.Linear(4, 4, bias=False)
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x, labels):
        hidden = self.position_bias(self.groups(self.ln(self.body(x)) * self.scale))
        return {"loss": (self.final_norm(hidden) - labels).square().sum()}


def trained(trainer_class, folder, arguments, **options):
    rows = torch.randn(14, 2, 4, generator=torch.Generator().manual_seed(1))
    data = [{"x": x, "labels": 3 * y} for x, y in rows]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    args = TrainingArguments(folder, per_device_train_batch_size=2, **quiet, **arguments)
    trainer = trainer_class(Model(), args, train_dataset=data, **options)
    trainer.train()
    return nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"weight_decay": 0.5, "adam_beta2": 0.9, "warmup_steps": 0.25, "max_grad_norm": 0.3},
        {"gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine", "warmup_steps": 2},
        {"optim": "sgd", "optim_args": "momentum=0.8, nesterov=true", "weight_decay": 0.5},
        {"optim": "sgd", "max_grad_norm": 0},
        {"optim": "adafactor", "weight_decay": 0.5},
        {"optim": "adagrad"},
        {"accelerator_config": json.dumps(IN_THREES)},
        {
            "lr_scheduler_type": "polynomial",
            "lr_scheduler_kwargs": '{"power": 2, "lr_end": "0.002"}',
        },
        {"optim": "rmsprop", "optim_args": "alpha=0.9"},
    ],
    ids=json.dumps,
)
def test_the_weights_are_trainers(tmp_path, arguments):
    arguments = {"learning_rate": 0.01, "max_steps": 9} | arguments
    converted = convert(yaml.safe_dump(arguments))
    assert converted.found == []
    theirs = trained(transformers.Trainer, tmp_path, arguments)
    ours = trained(tzopt.Trainer, tmp_path, {"max_steps": 9}, optimizer_config=converted.config)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


@pytest.mark.parametrize("warmup", [0, 4, 0.11])
@pytest.mark.parametrize(
    ("kind", "kwargs"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("polynomial", {}),
        ("polynomial", {"power": 2, "lr_end": 0.01}),
        ("cosine_with_restarts", {}),
        ("cosine_with_restarts", {"num_cycles": 4}),
        ("cosine_with_min_lr", {"min_lr": 0.02}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1}),
        ("inverse_sqrt", {}),
        ("inverse_sqrt", {"timescale": 7}),
        ("warmup_stable_decay", {"num_decay_steps": 8}),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 8, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
        ),
        ("warmup_stable_decay", {"num_decay_steps": 8, "warmup_type": "cosine"}),
    ],
    ids=json.dumps,
)
def test_the_rates_are_those_of_transformers(kind, kwargs, warmup):
    given = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": kwargs, "warmup_steps": warmup}
    converted = convert(json.dumps({"learning_rate": 0.1} | given), "--steps", "28")
    optimizer, wanted = torch.optim.SGD([torch.zeros(())], lr=0.1), []
    size = TrainingArguments.get_warmup_steps(type("Args", (), {"warmup_steps": warmup}), 28)
    scheduler = transformers.get_scheduler(kind, optimizer, size, 28, kwargs)
    for _ in range(28):
        wanted += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert converted.rates(28) == pytest.approx(wanted, abs=1e-12)
    assert [code for _, code in converted.found] == ["no-effect"] * (
        kind == "constant" and size > 0
    )


@pytest.mark.parametrize(
    ("line", "steps", "size"),
    [("warmup_ratio: 0.1", 39, 3), ("warmup_steps: 1", 39, 2), ("", 190, 5), ("", 9000, 100)],
)
def test_axolotl_rounds_its_warmup_down(line, steps, size):
    config = convert(f"base_model: a\nlearning_rate: 2e-4\nmax_steps: {steps}\n{line}").config
    assert config.dense_optimizer.cosine_annealing_learning_rate.warmup_size == size


def test_axolotls_floor():
    text = "lr_scheduler: cosine\nlearning_rate: 1\nwarmup_steps: 2\ncosine_min_lr_ratio: 0.2\n"
    converted = convert(text + "cosine_constant_lr_ratio: 0.8", "--steps", "10")
    falling = [0.2 + 0.4 * (1 + math.cos(math.pi * min(t / 6, 1))) for t in range(8)]
    assert converted.rates(10) == pytest.approx([0, 0.5, *falling])


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (
            "lr_scheduler_type: reduce_lr_on_plateau\nlr_scheduler_kwargs: {mode: max}",
            "adamw_optimizer { lr: 0.1 } plateau_learning_rate { mode: MAX }",
        ),
        (
            "optim: lion_32bit\nlr_scheduler_type: constant",
            "lion_optimizer { lr: 0.1 beta2: 0.999 }",
        ),
        (
            "pure_bf16: true\nlr_scheduler_type: constant",
            "adamw_optimizer { lr: 0.1 } half_precision: NATIVE",
        ),
        (
            "model: a\ntrain_dataset: b",  # LLaMA-Factory's own trainer
            "adamw_optimizer { lr: 0.1 weight_decay: 0.01 }",
        ),
    ],
)
def test_defaults_are_the_sources(source, wanted):
    ours = convert(f"learning_rate: 0.1\n{source}").config
    theirs = tzopt.loads(f"dense_optimizer {{ {wanted} }}")
    shown = [tzopt.loads(tzopt.show(config)).dense_optimizer for config in (ours, theirs)]
    assert shown[0] == shown[1]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("adafactor: true", "optim: adafactor"),
        ("adafactor: false", ""),
        ("max_grad_norm: ~", "max_grad_norm: 0"),
        ("base_model: a\nmax_grad_norm: ~", "base_model: a\nmax_grad_norm: 1"),
        (ACCELERATOR, "gradient_accumulation_steps: 3"),
        (
            "model: a\ntuner_type: lora",
            "weight_decay: 0.1\nadam_beta2: 0.95\nlr_scheduler_type: cosine",
        ),
        ("a: &a {weight_decay: 1}\nb: &b {weight_decay: 2}\n<<: [*a, *b]", "weight_decay: 1"),
        ("a: &a {weight_decay: 1}\nb: &b {weight_decay: 2}\n<<: *a\n<<: *b", "weight_decay: 2"),
    ],
)
def test_two_ways_to_say_one_thing(one, other):
    first, second = (convert(f"learning_rate: 0.1\nmax_steps: 90\n{way}") for way in (one, other))
    assert first.config == second.config


def test_axolotls_lora_plus_has_the_groups_of_peft():
    base = nn.ModuleDict({"words": nn.Embedding(4, 4), "body": nn.Linear(4, 4)})
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["words", "body"], bias="all"))
    rates = {"loraplus_lr_ratio": 8, "loraplus_lr_embedding": 1e-5}
    text = "base_model: a\nlearning_rate: 1e-3\nweight_decay: 0.1\nlr_scheduler: constant\n"
    converted = convert(text + yaml.safe_dump(rates))
    assert converted.found == [(3, "no-effect")]
    theirs = peft.optimizers.create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, **rates)
    found, wanted = (
        {p: (round(g["lr"], 12), g["weight_decay"]) for g in own.param_groups for p in g["params"]}
        for own in (tzopt.build(converted.config, model), theirs)
    )
    assert len(set(wanted.values())) == 3
    assert found == wanted


def test_a_quantised_optimizer_is_named_as_a_plugin():
    config = convert("learning_rate: 0.1\noptim: adamw_torch_8bit\nmax_steps: 5").config
    (group,) = tzopt.build(config, nn.Linear(2, 2)).param_groups
    assert config.dense_optimizer.custom_optimizer.type == "AdamW8bit"
    assert group["weight_decay"] == 0  # Trainer's default, where torchao has its own


@pytest.mark.parametrize(
    ("line", "status", "code"),
    [
        ("warmup_ratio: 0.1", 0, "inexact"),
        ("optim: paged_adamw_32bit", 0, "inexact"),
        ("optim: paged_adamw_8bit", 0, "inexact"),
        ("deepspeed: zero3.json", 0, "inexact"),
        ("loraplus_lr_ratio: 16\nweight_decay: 0.1", 0, "inexact"),
        ("accelerator_config: accelerate.json", 0, "inexact"),
        ("max_grad_norm: null", 0, "inexact"),
        ("max_grad_norm: null\nbase_model: a\nwarmup_steps: 0", 0, "no-effect"),
        ("optim: adamw_torch\nadafactor: true", 0, "no-effect"),
        ("lr_scheduler_kwargs: '{\"power\": 2'", 1, "bad-value"),
        ("lr_scheduler_kwargs: '{\"power\": [2]}'\nlr_scheduler_type: polynomial", 1, "bad-value"),
        (f"{ACCELERATOR}\ngradient_accumulation_steps: 2", 1, "conflict"),
        ("adam_beta1: 0.5\noptim: sgd", 0, "no-effect"),
        ("weight_decay: 0.1\nweight_decay: 0.2", 0, "no-effect"),
        ("weight_decya: 0.1", 0, "unknown-setting"),
        ("warmup_step: 10", 0, "unknown-setting"),
        ("gradient_acumulation_steps: 4", 0, "unknown-setting"),
        ("lr_scheduler: cosine\nwarmup_steps: 2", 0, "inexact"),
        ("warmup_steps: 500\nmax_steps: 10", 0, "run-length"),
        ("optim: galore_adamw", 1, "unsupported"),
        ("use_galore: true", 1, "unsupported"),
        ("optim_args: amsgrad=true", 1, "unsupported"),
        ("lr_scheduler_kwargs: {num_cycles: 2}\nlr_scheduler_type: cosine", 1, "unsupported"),
        ("lr_scheduler_kwargs: {power: 2}", 1, "unsupported"),
        ("adam_beta1: 1.5", 1, "out-of-range"),
        ("weight_decay: ${decay}", 1, "bad-value"),
        ("weight_decay: [0.1]", 1, "bad-value"),
        ("max_steps: 0.5", 1, "bad-value"),
        ("other: !!python/object/apply:os.getcwd []", 1, "bad-value"),
        ("other: &a [*a]", 1, "too-large"),
        ("other: a: b", 1, "syntax"),
        ("other: \x1b", 1, "syntax"),
    ],
)
def test_what_is_not_carried_over_is_reported_at_its_line(line, status, code):
    converted = convert(f"learning_rate: 1e-4\n{line}\n")
    assert (converted.status, converted.found) == (status, [(2, code)])
    assert bool(converted.text) == (status == 0)


@pytest.mark.parametrize(
    "text",
    ["a: &a {}\nb: {" + "<<: *a," * 20_000 + "}", "a: " + "[" * 101 + "]" * 101],
    ids=["merge keys", "depth"],
)
def test_yaml_is_not_read_past_a_limit(text):
    converted = convert(f"learning_rate: 1e-4\n{text}\nbroken: a: b\n")
    assert [code for _, code in converted.found] == ["too-large"]


@pytest.mark.parametrize(
    ("name", "text", "help"),
    [
        ("a.json", '// SFT\n{\n "learning_rate": 1e-4\n}', "JSON has no comments"),
        ("a.yaml", "learning_rate: 1e-4\nlr_scheduler_kwargs:\n\tmin_lr: 0", "not tabs"),
    ],
)
def test_a_slip_of_the_hand_is_named(name, text, help, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert main(["convert", str(tmp_path / name)]) == 1
    assert help in capsys.readouterr().err


def test_a_file_that_expands_without_end_is_refused():
    lines = [f"k{n}: &k{n} {{<<: [{', '.join([f'*k{n - 1}'] * 9)}]}}" for n in range(1, 30)]
    converted = convert("\n".join(["learning_rate: 1e-4", "k0: &k0 {a: 1}", *lines]))
    assert [code for _, code in converted.found] == ["too-large"]


CLEAN = "learning_rate: 1e-4 # né\nweight_decay: 0.1\nmax_steps: 1000\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("latin-1"),
        CLEAN.replace(": ", ":\xa0"),
        "---\nx: &x {weight_decay: .1, max_steps: 5}\n<<: *x\n"
        "learning_rate: '1e-4'\nmax_steps: 1_000",
        '{\n\t"learning_rate": 1e-4, "weight_decay": 0.1, "max_steps": 1000, "optim_args": null}',
    ],
)
def test_a_file_as_people_save_it(data):
    assert convert(data) == convert(CLEAN)


def test_all_of_trainers_own_json_converts(tmp_path):
    args = TrainingArguments(tmp_path, learning_rate=1e-4, weight_decay=0.1, max_steps=1000)
    assert convert(args.to_json_string()) == convert(CLEAN)


def test_no_argument_of_trainer_is_taken_for_a_slip():
    ours = ("adam_", "optim", "lr_", "warmup_", "learning_", "weight_", "max_", "num_train")
    names = [name for name in TrainingArguments.__dataclass_fields__ if not name.startswith(ours)]
    read = ("deepspeed", "gradient_accumulation_steps", "accelerator_config")
    others = [name for name in names if name not in read]
    assert len(others) > 50
    assert convert(yaml.safe_dump(dict.fromkeys(["learning_rate", *others], 1e-4))).found == []


@pytest.mark.parametrize(
    "text", ["", "- a", "num_processes: 8", "dense_optimizer { adam_optimizer { lr: 0.1 } }"]
)
def test_a_file_of_another_kind_is_refused(text):
    converted = convert(text)
    assert (converted.status, converted.text, len(converted.found)) == (1, "", 1)
