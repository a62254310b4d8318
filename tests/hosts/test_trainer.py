"""`tzopt.Trainer` ends at the weights of a plain Trainer that was given the same recipe."""

import dataclasses
import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from dense import assert_same, weights_of
from safetensors.torch import load_file
from torch import nn

import tzopt
from tzopt.host_versions import OLDEST

ADAMW = """adamw_optimizer { lr: 0.01 weight_decay: 0.1 eps: 1e-4 } no_decay {}
           linear_decay_learning_rate { warmup_size: 2 }"""
CLIP = 'grad_clipping { clipping_type: "norm" }'
THE_SAME = {"learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-4, "warmup_steps": 2}
TEXTS = [
    {"input_ids": ids, "labels": [-100] * (index % 4) + ids[index % 4 :]}
    for index, ids in enumerate(
        torch.randint(16, (10, 6), generator=torch.Generator().manual_seed(0)).tolist()
    )
]


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def config(more="", rest=CLIP):
    return tzopt.loads(f"dense_optimizer {{ {ADAMW} {more} }} {rest}")


def arguments(folder, cls=transformers.TrainingArguments, **options):
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_strategy": "no"}
    return cls(str(folder), use_cpu=True, disable_tqdm=True, bf16=False, **usual | options)


def ours(folder, config, model=None, cls=None, **options):
    args = arguments(folder, **options)
    data = {"train_dataset": TEXTS, "eval_dataset": TEXTS}
    return (cls or tzopt.Trainer)(model or llama(), args, optimizer_config=config, **data)


def plain(folder, model=None, cls=transformers.Trainer, **options):
    return cls(model or llama(), arguments(folder, **THE_SAME, **options), train_dataset=TEXTS)


def trained(trainer, resume=None):
    trainer.train(resume and str(resume))
    return weights_of(trainer.model)


def test_a_late_model_and_the_configs_accumulation_with_its_last_window(tmp_path):
    args, accumulating = arguments(tmp_path), config(rest=f"{CLIP} gradient_accumulation_steps: 2")
    late = tzopt.Trainer(None, args, None, TEXTS, model_init=llama, optimizer_config=accumulating)
    same = arguments(tmp_path, gradient_accumulation_steps=2, **THE_SAME)
    theirs = transformers.Trainer(None, same, None, TEXTS, model_init=llama)
    assert_same(trained(late), trained(theirs))
    assert (late.tzopt_optimizer.updates, late.tzopt_optimizer.epoch) == (6, 2)
    assert (args.gradient_accumulation_steps, args.max_grad_norm) == (1, 1)


def lora():
    return pytest.importorskip("peft").LoraConfig(r=2, target_modules=["q_proj", "v_proj"])


def test_lora(tmp_path):
    first, second = (pytest.importorskip("peft").get_peft_model(llama(), lora()) for _ in "12")
    assert_same(trained(ours(tmp_path, config(), first)), trained(plain(tmp_path, second)))


def test_trls_trainer_which_adds_the_adapters_itself(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import tokenizers

    class Ours(tzopt.TrainerMixin, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(16)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1")

    def end_of(cls, options, **more):
        args = arguments(tmp_path, trl.SFTConfig, **options)
        data = datasets.Dataset.from_list([{"input_ids": text["input_ids"]} for text in TEXTS])
        more |= {"processing_class": tokenizer, "peft_config": lora()}
        return trained(cls(llama(), args, train_dataset=data, **more))

    assert_same(end_of(Ours, {}, optimizer_config=config()), end_of(trl.SFTTrainer, THE_SAME))


class ShortOfMemory:
    def training_step(self, model, inputs, *args):
        if len(inputs["input_ids"]) > 3 and self.state.global_step == self.fails_at:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *args)


@pytest.mark.parametrize("fails_at", [0, 2])
def test_a_batch_size_that_is_found_by_trying(tmp_path, fails_at):
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 4, "max_steps": 6}
    options["dataloader_drop_last"] = True
    mine, theirs = (
        type("Short", (ShortOfMemory, base), {"fails_at": fails_at})
        for base in (tzopt.Trainer, transformers.Trainer)
    )
    assert_same(
        trained(ours(tmp_path, config(), cls=mine, **options)),
        trained(plain(tmp_path, cls=theirs, **options)),
    )


def test_it_resumes_a_plain_trainers_checkpoint_and_its_own(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3}
    whole = trained(plain(tmp_path / "plain", **saving))
    switched = trained(ours(tmp_path, config(), **saving), tmp_path / "plain/checkpoint-3")
    assert_same(switched, whole)
    assert_same(trained(ours(tmp_path, config()), tmp_path / "checkpoint-6"), switched, 0)
    assert_same(trained(plain(tmp_path), tmp_path / "checkpoint-6"), whole)  # and back
    built = tzopt.build(config(), llama(), num_steps=10)
    built.load_state_dict(torch.load(tmp_path / "checkpoint-6/optimizer.pt"))
    assert built.updates == 6


@pytest.mark.parametrize("rule", ["sgd_optimizer { lr: 0.01 }", "lr: 0.02"])
def test_a_plain_trainer_says_why_it_cannot_resume_another_recipe(tmp_path, rule):
    text = config(f'part_optimizers {{ module: "lm_head" {rule} }}')
    whole = trained(ours(tmp_path, text, max_steps=3, save_strategy="steps", save_steps=2))
    with pytest.raises(ValueError, match=r"Resume with tzopt.Trainer"):
        trained(plain(tmp_path), tmp_path / "checkpoint-2")
    assert_same(trained(ours(tmp_path, text, max_steps=3), tmp_path / "checkpoint-2"), whole, 0)


@pytest.mark.parametrize(
    ("optim", "named"),
    [
        ("adamw_8bit", 'library: "bitsandbytes" type: "AdamW8bit"'),
        ("adamw_torch_8bit", 'library: "torchao" type: "AdamW8bit"'),
    ],
)
def test_it_takes_over_8_bit_state(optim, named, tmp_path):
    """Trainer has bitsandbytes keep an embedding's state in 32 bits, and it stays so."""

    def wide_llama():  # both libraries quantize the state of 4096 values or more
        (sizes := llama().config).vocab_size = 512
        return transformers.LlamaForCausalLM(sizes)

    custom = f'custom_optimizer {{ {named} lr: 0.01 params: "weight_decay=0.1, eps=1e-4" }}'
    text = f"{custom} no_decay {{}} linear_decay_learning_rate {{ warmup_size: 2 }}"
    eight_bit = tzopt.loads(f"dense_optimizer {{ {text} }} {CLIP}")
    saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 8}
    with torch.compiler.set_stance("force_eager"):
        whole = trained(plain(tmp_path / "plain", wide_llama(), optim=optim, **saving))
        switching = ours(tmp_path, eight_bit, wide_llama(), **saving)
        assert_same(switched := trained(switching, tmp_path / "plain/checkpoint-3"), whole, 1e-4)
        resuming = ours(tmp_path, eight_bit, wide_llama(), max_steps=8)
        assert_same(trained(resuming, tmp_path / "checkpoint-6"), switched, 0)


def on_two_ranks(folder, more, options):
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    def with_fsdp_on_a_cpu(state, *args, fsdp_plugin=None, **kwargs):
        """accelerate turns it on only for accelerators, though nothing else in it needs one."""
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    before, start = dict(os.environ), AcceleratorState.__init__
    AcceleratorState.__init__ = with_fsdp_on_a_cpu
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    saving = {"save_strategy": "steps", "save_steps": 2, **options}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", tzopt.ConfigWarning)
            whole = trained(plain(folder / "plain", **saving))
            trainer = ours(folder, config(more), **saving)
            assert_same(trained(trainer), whole)
            for checkpoint in ("checkpoint-2", "plain/checkpoint-2"):
                assert_same(
                    trained(ours(folder, config(more), **options), folder / checkpoint), whole
                )
            assert_counts_tokens(folder / "tokens", more, **options)
        return hasattr(trainer.model.lm_head.weight, "placements")
    finally:
        AcceleratorState.__init__ = start
        AcceleratorState._reset_state()
        PartialState._reset_state()
        os.environ.clear()
        os.environ.update(before)


def test_sharded_state_on_two_ranks(two_ranks, tmp_path):
    two_ranks(on_two_ranks, tmp_path, "enable_state_sharding: true", {})


def test_fsdp2_on_two_ranks(two_ranks, tmp_path):
    """On a CPU, a plain Trainer cannot save a FULL_STATE_DICT either."""
    options = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    assert two_ranks(on_two_ranks, tmp_path, "", options) == [True, True]


@pytest.mark.parametrize("save_only_model", [False, True])
@pytest.mark.parametrize("takes_the_worst", [False, True])  # which is an earlier one
def test_it_evaluates_with_the_averages_and_saves_them(tmp_path, save_only_model, takes_the_worst):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    options |= {"save_only_model": save_only_model, "greater_is_better": takes_the_worst}
    trainer = ours(tmp_path, config("ema { decay: 0.5 }"), **options)
    weights, loss = trained(trainer), trainer.evaluate()["eval_loss"]
    best, averaged = trainer.state.best_model_checkpoint, llama()
    averaged.load_state_dict(load_file(f"{best}/ema/model.safetensors"))
    assert (
        loss == trainer.state.best_metric == plain(tmp_path, averaged).evaluate(TEXTS)["eval_loss"]
    )
    assert not torch.equal(averaged.lm_head.weight, weights[-1])
    assert torch.equal(load_file(f"{best}/model.safetensors")["lm_head.weight"], weights[-1])


def test_a_schedule_free_optimizer_is_saved_and_left_in_its_mode_for_use(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")
    text = 'custom_optimizer { library: "schedulefree" type: "AdamWScheduleFree" lr: 0.01 }'
    free = tzopt.loads(f"dense_optimizer {{ {text} }} {CLIP}")
    actual = trained(ours(tmp_path, free, save_strategy="epoch"))
    theirs = plain(tmp_path, lr_scheduler_type="constant")
    theirs.optimizer = optimizer = schedulefree.AdamWScheduleFree(theirs.model.parameters(), 0.01)
    theirs.train()
    optimizer.eval()
    assert_same(actual, weights_of(theirs.model))
    assert_same(trained(ours(tmp_path, free), tmp_path / "checkpoint-5"), actual)


class StopsAfterThree(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 3


def test_the_best_model_of_a_schedule_free_run_that_was_stopped_stays_as_saved(tmp_path):
    pytest.importorskip("schedulefree")
    text = 'custom_optimizer { library: "schedulefree" type: "AdamWScheduleFree" lr: 0.01 }'
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    free = tzopt.loads(f"dense_optimizer {{ {text} }}")
    trainer = ours(tmp_path, free, load_best_model_at_end=True, **options)
    trainer.add_callback(StopsAfterThree)
    trainer.train()
    assert_same(trainer.model.state_dict(), load_file(tmp_path / "checkpoint-2/model.safetensors"))


def test_going_back_to_a_model_alone_keeps_no_state_of_the_later_steps(tmp_path):
    trainer = ours(tmp_path, config(), save_strategy="epoch", save_only_model=True)
    trainer.train()
    with pytest.warns(tzopt.ConfigWarning, match="starts afresh"):
        trainer.train(str(tmp_path / "checkpoint-5"))
    assert trainer.tzopt_optimizer.state[trainer.model.lm_head.weight]["step"] == 5


def test_it_logs_what_a_plain_trainer_does_and_our_metrics(tmp_path):
    mine, theirs = ours(tmp_path, config(), logging_steps=1), plain(tmp_path, logging_steps=1)
    trained(mine), trained(theirs)
    for actual, expected in zip(
        mine.state.log_history[:-1], theirs.state.log_history, strict=False
    ):
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4)
        assert (actual["updates"], actual["lr/dense"]) == (actual["step"], actual["learning_rate"])


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.1}, {"max_grad_norm": 0}])
def test_without_grad_clipping_max_grad_norm_means_what_it_does_to_trainer(tmp_path, options):
    actual = trained(ours(tmp_path, config(rest=""), **options))
    assert_same(actual, trained(plain(tmp_path, **{"max_grad_norm": 1.0} | options)))


@pytest.mark.parametrize(
    "options",
    [
        {"optim": "adafactor"},
        {"lr_scheduler_kwargs": {"min_lr": 1e-5}},
        {"lr_scheduler_type": "cosine"},
        {"max_grad_norm": 0.5},
        {"gradient_accumulation_steps": 3},
    ],
)
def test_an_argument_that_the_config_overrules_is_reported(tmp_path, options):
    accumulating = config(rest=f"{CLIP} gradient_accumulation_steps: 2")
    ours(tmp_path, accumulating, **THE_SAME, optim="adamw_torch", gradient_accumulation_steps=2)
    with pytest.warns(tzopt.ConfigWarning, match=f"does not use `{next(iter(options))}` "):
        ours(tmp_path, accumulating, **options)


def test_a_length_in_the_config_gives_way_to_trainers(tmp_path):
    with pytest.warns(tzopt.ConfigWarning, match="99 updates, but the host's 10"):
        actual = trained(ours(tmp_path, config(rest=f"{CLIP} num_steps: 99")))
    assert_same(actual, trained(plain(tmp_path)))


def test_evaluations_feed_a_plateau(tmp_path):
    text = "adamw_optimizer { lr: 0.01 } plateau_learning_rate { mode: MAX patience: 0 }"
    plateau = tzopt.loads(f"dense_optimizer {{ {text} }} {CLIP}")
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    same = {"learning_rate": 0.01, "lr_scheduler_type": "reduce_lr_on_plateau"}
    same |= {"lr_scheduler_kwargs": {"mode": "max", "patience": 0}}
    theirs = transformers.Trainer(
        llama(), arguments(tmp_path, **options | same), None, TEXTS, TEXTS
    )
    expected, trainer = trained(theirs), ours(tmp_path, plateau, **options)
    assert_same(trained(trainer), expected)
    assert trainer.tzopt_optimizer.learning_rates()["dense"] < 0.001


class Towers(nn.Module):
    """The two tables get one and the same gradient tensor."""

    def __init__(self):
        super().__init__()
        ones = (torch.ones(4, 2) for _ in "12")
        self.a, self.b = (nn.Embedding.from_pretrained(w, False, sparse=True) for w in ones)

    def forward(self, ids):
        return {"loss": ((self.a(ids) + self.b(ids)) * torch.tensor([3.0, 4.0])).sum()}


@pytest.mark.parametrize(("max_norm", "step"), [(0, [6.0, 8.0]), (2**0.5, [0.6, 0.8])])
def test_tables_train_under_the_hosts_norm(tmp_path, max_norm, step):
    tables = tzopt.loads("sparse_optimizer { sgd_optimizer { lr: 1 } }")
    args = arguments(tmp_path, max_steps=1, max_grad_norm=max_norm)
    trainer = tzopt.Trainer(Towers(), args, None, [{"ids": 0}] * 2, optimizer_config=tables)
    for weight in trained(trainer):
        assert_same(weight, torch.cat([1 - torch.tensor([step]), torch.ones(3, 2)]))


def test_a_resumed_lora_saves_todays_averages(tmp_path):
    def averages_at_the_end(folder, resume=None):
        model = pytest.importorskip("peft").get_peft_model(llama(), lora())
        trainer = ours(folder, config("ema { decay: 0.5 }"), model, save_strategy="epoch")
        trained(trainer, resume)
        assert list(model.peft_config) == ["default"]
        return list(load_file(folder / "checkpoint-10/ema/adapter_model.safetensors").values())

    whole = averages_at_the_end(tmp_path / "whole")
    assert_same(averages_at_the_end(tmp_path / "resumed", tmp_path / "whole/checkpoint-5"), whole)


def test_arguments_that_are_set_later_are_held_against_the_config_too(tmp_path):
    trainer = ours(tmp_path, config(rest=f"{CLIP} gradient_accumulation_steps: 2"))
    trainer.args.learning_rate = 0.5
    with pytest.warns(tzopt.ConfigWarning, match="does not use `learning_rate`"):
        trainer.train()
    trainer.args.learning_rate, trainer.args.max_grad_norm = 0.01, 0.5
    with pytest.warns(tzopt.ConfigWarning, match="does not use `max_grad_norm`"):
        trainer.train()
    trainer.args.gradient_accumulation_steps = 3
    with pytest.raises(tzopt.ConfigError, match="no longer the config's 2"):
        trainer.train()


def test_a_config_that_says_not_to_accumulate_overrules_trainer(tmp_path):
    single = config(rest=f"{CLIP} gradient_accumulation_steps: 1")
    with pytest.warns(tzopt.ConfigWarning, match="does not use `gradient_accumulation_steps`"):
        trainer = ours(tmp_path, single, gradient_accumulation_steps=5)
    assert_same(trained(trainer), trained(plain(tmp_path)))


def test_trainers_norm_leaves_out_what_a_rule_freezes(tmp_path):
    frozen = config('part_optimizers { module: "lm_head" frozen: true }', rest="")
    theirs = plain(tmp_path, max_grad_norm=0.5)
    theirs.model.lm_head.requires_grad_(False)
    assert_same(trained(ours(tmp_path, frozen, max_grad_norm=0.5)), trained(theirs))


def test_a_subclass_with_its_own_optimizer_is_refused(tmp_path):
    class Own(tzopt.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.Adam(self.model.parameters())
            return self.optimizer

    with pytest.raises(tzopt.ConfigError, match="`Own` makes an optimizer"):
        ours(tmp_path, config(), cls=Own).train()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(TEXTS[:6])


def test_a_resume_over_a_stream_stays_in_its_epoch(tmp_path):
    def last_epoch(resume=None):
        args = arguments(tmp_path, max_steps=5, save_strategy="steps", save_steps=4)
        trainer = tzopt.Trainer(llama(), args, None, Stream(), optimizer_config=config())
        trained(trainer, resume)
        return trainer.tzopt_optimizer.epoch

    assert last_epoch() == last_epoch(tmp_path / "checkpoint-4") == 1


def rates_of(trainer, resume=None):
    trained(trainer, resume)
    return [log["learning_rate"] for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize(
    ("schedule", "rest"),
    [
        ("linear_decay_learning_rate {}", "schedule_unit: TOKENS num_tokens: 200"),
        ("plateau_learning_rate { mode: MAX patience: 0 threshold: 0.5 }", ""),
    ],
)
def test_a_resume_without_an_optimizer_keeps_its_place_in_the_schedule(tmp_path, schedule, rest):
    text = tzopt.loads(f"dense_optimizer {{ adamw_optimizer {{ lr: 0.01 }} {schedule} }} {rest}")
    options = {"max_steps": 4, "logging_steps": 1, "eval_strategy": "steps"}
    saving = {"save_strategy": "steps", "save_steps": 2, "save_only_model": True}
    whole = rates_of(ours(tmp_path, text, **options | saving))
    assert 0.01 > whole[2] > whole[3]
    with pytest.warns(tzopt.ConfigWarning, match="has no optimizer"):
        assert rates_of(ours(tmp_path, text, **options), tmp_path / "checkpoint-2") == whole


@pytest.mark.filterwarnings("ignore:(?s).*has no optimizer")
def test_a_plain_trainers_model_alone_gives_its_step_but_not_its_tokens(tmp_path):
    options, folder = {"max_steps": 4, "logging_steps": 1}, tmp_path / "checkpoint-3"
    saving = {"save_strategy": "steps", "save_steps": 3, "save_only_model": True}
    whole = rates_of(plain(tmp_path, **options | saving))
    assert rates_of(ours(tmp_path, config(), **options), folder) == pytest.approx(whole)
    with pytest.raises(tzopt.CheckpointError, match="TOKENS"):
        trained(ours(tmp_path, config(rest="schedule_unit: TOKENS num_tokens: 99")), folder)


class InTokensByHand(transformers.Trainer):
    """It sets each rate from the `num_items_in_batch` of the updates before."""

    tokens = 0

    def get_batch_samples(self, *args):
        batches, items = super().get_batch_samples(*args)
        for group in self.optimizer.param_groups:
            group["lr"] = 0.01 * min(self.tokens / 2, (200 - self.tokens) / 198)
        self.tokens += int(items.sum())
        return batches, items


def assert_counts_tokens(folder, more="", **options):
    options |= {"gradient_accumulation_steps": 2}
    text = config(more, f"{CLIP} schedule_unit: TOKENS num_tokens: 200")
    expected = trained(theirs := plain(folder, cls=InTokensByHand, **options))
    for resume in (None, folder / "checkpoint-3"):
        saving = {} if resume else {"save_strategy": "steps", "save_steps": 3}
        trainer = ours(folder, text, **options | saving)
        assert_same(trained(trainer, resume), expected)
        assert trainer.tzopt_optimizer.metrics()["tokens"] == theirs.tokens


def test_it_counts_the_tokens_that_trainer_divides_the_loss_by(tmp_path):
    assert_counts_tokens(tmp_path)


def test_a_unit_that_trainer_cannot_count_is_refused(tmp_path):
    in_steps = config(rest="schedule_unit: STEPS gradient_accumulation_steps: 2")
    with pytest.raises(tzopt.ConfigError, match=r"STEPS.*`gradient_accumulation_steps`"):
        ours(tmp_path, in_steps).train()
    tables = tzopt.loads("schedule_unit: TOKENS sparse_optimizer { sgd_optimizer { lr: 1 } }")
    args = arguments(tmp_path)
    with pytest.raises(tzopt.ConfigError, match="TOKENS` counts `labels`"):
        tzopt.Trainer(Towers(), args, None, [{"ids": 0}], optimizer_config=tables).train()


@dataclasses.dataclass
class WithRollouts(transformers.TrainingArguments):
    def __post_init__(self):
        super().__post_init__()
        self.rollouts = self.gradient_accumulation_steps


def test_arguments_that_derive_from_the_accumulation_must_have_the_configs(tmp_path):
    text, trl = config(rest=f"{CLIP} gradient_accumulation_steps: 2"), pytest.importorskip("trl")
    for kind in (WithRollouts, trl.GRPOConfig, trl.RLOOConfig):
        given = {"per_device_train_batch_size": 8}
        with pytest.raises(tzopt.ConfigError, match="give it `gradient_accumulation_steps=2`"):
            tzopt.Trainer(llama(), arguments(tmp_path, kind, **given), optimizer_config=text)
        agreeing = arguments(tmp_path, kind, gradient_accumulation_steps=2, **given)
        tzopt.Trainer(llama(), agreeing, optimizer_config=text)


@pytest.mark.parametrize(("name", "version"), [("transformers", "5.2.9"), ("accelerate", "1.3.0")])
def test_an_old_host_is_refused(tmp_path, monkeypatch, name, version):
    plain(tmp_path)  # which makes an `Accelerator`
    monkeypatch.setattr(sys.modules[name], "__version__", version)
    with pytest.raises(tzopt.ConfigError, match=f"{name} is {version}, and tzopt needs"):
        ours(tmp_path, config())
    with pytest.raises(tzopt.ConfigError, match=f"{name} is {version}, and tzopt needs"):
        trainer = plain(tmp_path)
        trainer.optimizer = tzopt.build(config(), trainer.model, num_steps=10)
        trainer.add_callback(tzopt.TrainerCallback())
        trainer.train()


def test_the_package_asks_for_the_hosts_that_it_does_not_refuse():
    project = (Path(tzopt.__file__).parent.parent / "pyproject.toml").read_text()
    for name, version in OLDEST.items():
        assert f'"{name.removeprefix("pytorch_")}>={version}"' in project


def test_weights_on_one_memory_are_tied_before_a_move_could_part_them(tmp_path):
    model = llama()
    model.lm_head.weight.data = model.model.embed_tokens.weight.data
    ours(tmp_path, config(), model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
