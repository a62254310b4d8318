"""Other people's optimizers, against themselves wired by hand: under a schedule, and resumed."""

import copy
import json

import bitsandbytes
import pytest
import pytorch_optimizer
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
import torchao.optim
from dense import assert_same, build, loss_of, make_batches, make_model, train, weights_of, wrap
from prodigyopt import Prodigy
from torch import nn

import tzopt

BATCHES = make_batches(8)
DECAY = "linear_decay_learning_rate { decay_size: 10 }"
tzopt.register_optimizer("Prodigy")(Prodigy)


@tzopt.register_optimizer("SharpSGD")
class SharpSGD(pytorch_optimizer.SAM):
    def __init__(self, params, lr):
        super().__init__(params, torch.optim.SGD, lr=lr, momentum=0.9)


@pytest.fixture(autouse=True)
def _compile_nothing():
    with torch.compiler.set_stance("force_eager"):  # torchao would compile for each shape
        yield


def plugin(name, lr, library=None):
    where = f'library: "{library}"' if library else ""
    return f'custom_optimizer {{ {where} type: "{name}" lr: {lr} }}'


def wide_model():
    return make_model(1024)  # torchao and bitsandbytes pack the state of 4096 values or more


def fit(model, optimizer, batches, scheduler=None):
    getattr(optimizer, "train", lambda: None)()
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            return loss

        closure()
        optimizer.step(closure)
        if scheduler:
            scheduler.step()
    getattr(optimizer, "eval", lambda: None)()
    return weights_of(model)


CLASSES = {
    plugin("Prodigy", 1): (Prodigy, 1),
    plugin("SharpSGD", 1e-4): (SharpSGD, 1e-4),
    plugin("AdamWScheduleFree", 0.01, "schedulefree"): (schedulefree.AdamWScheduleFree, 0.01),
    plugin("AdamW8bit", 0.01, "torchao"): (torchao.optim.AdamW8bit, 0.01),
    plugin("AdamW4bit", 0.01, "torchao"): (torchao.optim.AdamW4bit, 0.01),
    plugin("AdamW8bit", 0.01, "bitsandbytes"): (bitsandbytes.optim.AdamW8bit, 0.01),
    plugin("Lion8bit", 0.001, "bitsandbytes"): (bitsandbytes.optim.Lion8bit, 0.001),
    plugin("Lion", 0.01, "pytorch_optimizer"): (pytorch_optimizer.Lion, 0.01),
    # It counts its steps in an attribute.
    plugin("StableSPAM", 0.01, "pytorch_optimizer"): (pytorch_optimizer.StableSPAM, 0.01),
    # Its state has a dict whose keys are numbers.
    plugin("AggMo", 1e-5, "pytorch_optimizer"): (pytorch_optimizer.AggMo, 1e-5),
}


# The shape of Prodigy's state depends on the weights' values, which bare `dcp.load` cannot follow.
WAYS = [(text, how) for text in CLASSES for how in ("tzopt", "dcp", "torch")]
WAYS.remove((plugin("Prodigy", 1), "dcp"))


@pytest.mark.parametrize(("text", "how"), WAYS)
def test_it_trains_and_resumes_as_it_would_by_hand(text, how, tmp_path):
    cls, lr = CLASSES[text]
    theirs = cls((model := wide_model()).parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, lambda t: 1 - t / 10)
    expected = [fit(model, theirs, half, scheduler) for half in (BATCHES[:4], BATCHES[4:])]

    old = build(f"{text} {DECAY}", old_model := wide_model())
    new = build(f"{text} {DECAY}", model := wide_model())
    assert_same(fit(old_model, old, BATCHES[:4]), expected[0])
    tzopt.save_checkpoint(tmp_path / "folder", old_model, old)
    if how == "tzopt":
        tzopt.load_checkpoint(tmp_path / "folder", model, new)
    elif how == "dcp":
        dcp.load({"model": model, "optimizer": new}, checkpoint_id=tmp_path / "folder")
    else:
        torch.save(old.state_dict(), tmp_path / "file")
        new.load_state_dict(torch.load(tmp_path / "file", weights_only=True))
        model.load_state_dict(old_model.state_dict())
    assert_same(resumed := fit(model, new, BATCHES[4:]), fit(old_model, old, BATCHES[4:]), 0)
    assert_same(resumed, expected[1], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bitsandbytes_overrides_reach_their_parameters_and_no_others(dtype, request, tmp_path):
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    request.addfinalizer(manager.initialize)
    eight_bit = plugin("AdamW8bit", 0.01, "bitsandbytes")
    text = f'{eight_bit} part_optimizers {{ module: "1" {eight_bit} }}'

    def bits_after_a_step(optimizer):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        return [8 * optimizer.state[layer.weight]["state1"].itemsize for layer in model]

    layers = [bitsandbytes.nn.StableEmbedding(64, 64), *(nn.Linear(64, 64) for _ in range(3))]
    model = nn.Sequential(*layers).to(dtype)
    manager.override_config(model[3].weight, "optim_bits", 32)
    manager.register_parameters(model.parameters())
    optimizer = build(text, model)
    assert bits_after_a_step(optimizer) == [32, 8, 8, 32]
    tzopt.save_checkpoint(tmp_path, model, optimizer)
    tzopt.load_checkpoint(tmp_path, model, resumed := build(text, model))
    assert bits_after_a_step(resumed) == [32, 8, 8, 32]


def test_packed_state_is_counted_at_its_real_size():
    optimizer = build(plugin("AdamW8bit", 1, "torchao"), nn.Linear(256, 256, bias=False))
    codes, scales, table, step = 256 * 256, 256 * 4, 256 * 4, 4
    assert optimizer.plan.state_bytes == 2 * (codes + scales + table) + step


def test_a_class_that_would_change_its_rate_is_reported():
    with pytest.warns(tzopt.ConfigWarning, match="would turn this `lr` into 0.1"):
        build(plugin("GrokFastAdamW", 0.3, "pytorch_optimizer"), make_model())


def muon(name, lr, params):
    return plugin(name, lr, "pytorch_optimizer").replace("}", f'params: "{params}" }}')


@pytest.mark.parametrize("name", ["Muon", "AdaMuon", "NorMuon", "AdaGO", "MuonClip"])
def test_a_muon_variant_needs_only_a_config(name):
    model = make_model()
    groups = [
        {"params": [model.encoder.weight], "use_muon": True},
        {"params": [model.decoder.weight], "use_muon": False, "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "use_muon": False},
    ]
    theirs = getattr(pytorch_optimizer, name)(groups, lr=0.02, weight_decay=0.2, adamw_lr=0.001)
    expected = fit(model, theirs, BATCHES)
    hidden = muon(name, 0.02, "use_muon=True, weight_decay=0.2")
    rest = muon(name, 0.001, "use_muon=False, weight_decay=0.1")
    text = f'{rest} no_decay {{}} part_optimizers {{ regex_pattern: "encoder.weight" {hidden} }}'
    assert_same(fit(model := make_model(), build(text, model), BATCHES), expected, 0)


@pytest.mark.parametrize(
    ("params", "words"),
    [("momentun=0.9", "(?s)ignores `momentun`.*mean `momentum`"), ("adamw_lr=1", "is unused")],
)
def test_an_argument_that_it_would_swallow_is_reported(params, words):
    with pytest.warns(tzopt.ConfigWarning, match=words):
        build(muon("Muon", 0.02, f"use_muon=True, {params}"), make_model())


def test_a_rate_that_is_a_tensor_stays_one():
    model = make_model()
    groups = [{"params": model.parameters(), "lr": torch.tensor(0.5)}]
    optimizer = build(f"adam_optimizer {{ lr: 0.1 }} {DECAY}", model, params=groups)
    rate = optimizer.param_groups[0]["lr"]
    train(model, optimizer, BATCHES[:2])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == pytest.approx(0.4)


def test_schedule_free_master_weights_are_those_of_an_fp32_run():
    text = plugin("AdamWScheduleFree", 1e-4, "schedulefree")
    half, full = nn.Linear(8, 8, bias=False).bfloat16(), nn.Linear(8, 8, bias=False)
    full.load_state_dict(half.state_dict())
    ours = build(f"{text} half_precision: MASTER_WEIGHTS", half)
    for model, optimizer in (
        (half, ours),
        (full, schedulefree.AdamWScheduleFree([full.weight], 1e-4)),
    ):
        optimizer.train()
        for step in range(9):
            model.weight.grad = torch.full_like(model.weight, step + 1)
            optimizer.step()
        optimizer.eval()
    assert_same(ours.state_dict()["state"]["weight"]["tzopt_master"], full.weight.detach(), 1e-7)


class TestSharing:
    PRODIGY = 'custom_optimizer { type: "Prodigy" lr: 1 params: "weight_decay=0.01" %s }'

    @staticmethod
    def by_hand(**head):
        model = make_model()
        groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters(), **head}]
        return fit(model, Prodigy(groups, weight_decay=0.01), BATCHES * 4)

    def test_a_rule_with_the_blocks_rates_is_a_group_of_its_instance(self):
        rule = 'part_optimizers { module: "decoder" weight_decay: 0 }'
        optimizer = build(self.PRODIGY % "" + rule, model := make_model())
        assert_same(fit(model, optimizer, BATCHES * 4), self.by_hand(weight_decay=0))

    def test_one_with_other_rates_is_only_on_request(self):
        rule = 'part_optimizers { module: "decoder" lr_scale: 0 }'
        assert "a Prodigy of its own" in str(build(self.PRODIGY % "" + rule, make_model()).plan)
        optimizer = build(self.PRODIGY % "share_instance: true" + rule, model := make_model())
        assert_same(fit(model, optimizer, BATCHES * 4), self.by_hand(lr=0))

    def test_format_1_goes_on_with_the_blocks_values(self, caplog):
        """It had an instance for each rule, as a rule with its own optimizer still has."""
        own = f'part_optimizers {{ module: "decoder" {self.PRODIGY % ""} }}'
        fit(model := make_model(), old := build(self.PRODIGY % "" + own, model), BATCHES * 2)
        saved = copy.deepcopy(old.state_dict())
        block, rule = saved["param_groups"]
        manifest = json.loads(block["manifest"])
        texts = [{k: repr(v) for k, v in g["settings"].items()} for g in manifest["groups"]]
        format_1 = {key: manifest[key] for key in ("updates", "epoch", "parameters")}
        format_1 |= {"format": 1, "loss_scale": None, "ema_unstarted": None}
        format_1["run_settings"] = {"gradient_accumulation_steps": "1"}
        format_1["group_settings"] = [text | {"schedule": "none"} for text in texts]
        block["manifest"] = json.dumps(format_1)
        new = build(self.PRODIGY % "" + 'part_optimizers { module: "decoder" lr_scale: 1 }', model)
        new.load_state_dict(saved)
        assert new.param_groups[1]["d"] == block["d"] != rule["d"]
        assert "`dense/decoder` takes the block's `d`" in caplog.text


def resumed_under_fsdp(folder):
    text, ends = plugin("AdamW8bit", 0.01, "torchao"), []
    for is_resumed in (False, True):
        optimizer = build(text, model := wrap(make_model(2048), "fsdp"))
        kinds = {type(optimizer.state[model.encoder.weight]["exp_avg"].to_local()).__name__}
        with torch.compiler.set_stance("force_eager"):
            if is_resumed:
                tzopt.load_checkpoint(folder, model, optimizer)
            else:
                train(model, optimizer, BATCHES[:2])
                tzopt.save_checkpoint(folder, model, optimizer)
            ends.append(train(model, optimizer, BATCHES[2:4]))
        kinds.add(type(optimizer.state[model.encoder.weight]["exp_avg"].to_local()).__name__)
        assert kinds == {"OptimState8bit"}
    assert_same(*ends, 1e-3)  # it is quantized anew


def test_under_fsdp_packed_state_keeps_its_size_from_the_start_and_over_a_resume(
    two_ranks, tmp_path
):
    two_ranks(resumed_under_fsdp, tmp_path / "run")


def sharded(name):
    build(f"{plugin(name, 1)} enable_state_sharding: true", wrap(make_model(), "ddp"))


def test_state_sharding_reports_a_class_that_needs_all_its_parameters(two_ranks):
    assert two_ranks(sharded, "NAdam") == [None, None]
    with pytest.raises(AssertionError, match="`Prodigy` looks at all its parameters together"):
        two_ranks(sharded, "Prodigy")


@pytest.mark.parametrize(
    ("text", "rest", "words"),
    [
        (plugin("Lian", 1, "pytorch_optimizer"), "", "the nearest are `Lion`"),
        (plugin("load_optimizer", 1, "pytorch_optimizer"), "", "has no optimizer"),
        (plugin("optim.Adam", 1, "timm"), "", "not the name of a class"),
        (plugin("Muon", 1, "pytorch_optimizer"), "", "add `use_muon=True`"),
        (plugin("Adam", 1, "os"), "", "`library` is"),
        (plugin("SharpSGD", 1), "gradient_accumulation_steps: 2", "computes its own gradients"),
    ],
)
def test_what_cannot_work_is_refused(text, rest, words):
    with pytest.raises(tzopt.ConfigError, match=words):
        build(text, make_model(), rest)
