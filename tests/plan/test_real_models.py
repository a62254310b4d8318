"""Rules mean the model as its author wrote it, and parameters on one memory are one weight."""

import copy
from contextlib import nullcontext

import pytest
import torch
from dense import (
    BUILT_IN,
    assert_same,
    build,
    loss_of,
    make_batches,
    make_model,
    optimizer_text,
    wrap,
)
from ranks import rank_and_size
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune

import tzopt

SGD = "sgd_optimizer { lr: 0.1 weight_decay: 0.1 }"
BATCHES = make_batches(4)


def adapted():
    peft = pytest.importorskip("peft")
    blocks = nn.ModuleList(make_model() for _ in range(2))
    model = nn.ModuleDict({"blocks": blocks, "head": nn.Linear(1, 1)})
    lora = peft.LoraConfig(r=1, target_modules=["encoder"], modules_to_save=["head"], bias="all")
    return peft.get_peft_model(model, lora)


def owned_by_the_rule(selector, model):
    plan = build(f"{SGD} part_optimizers {{ {selector} lr: 1 }}", model).plan
    return {a.name.removeprefix("base_model.model.") for a in plan.assignments if a.rule.lr == 1}


ADAPTER = {f"blocks.1.encoder.lora_{side}.default.weight" for side in "AB"}


@pytest.mark.parametrize(
    ("selector", "right"),
    [
        ('module: "head.weight"', {"head.modules_to_save.default.weight"}),
        ('module: "blocks.1.encoder"', {*ADAPTER, "blocks.1.encoder.base_layer.bias"}),
        (
            'module: "base_model.model.blocks.1.encoder.base_layer"',
            {"blocks.1.encoder.base_layer.bias"},
        ),
        ('regex_pattern: "blocks.1.*lora.*"', ADAPTER),
        ('regex_pattern: ".*[.]blocks.1.*lora.*"', ADAPTER),
        ('regex_pattern: "(?!blocks).*weight"', {"head.modules_to_save.default.weight"}),
        ('regex_pattern: "base_model.model.blocks.(?!0).*weight"', ADAPTER),
    ],
)
def test_under_peft_a_rule_takes_either_name(selector, right):
    assert owned_by_the_rule(selector, adapted()) == right


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_under_peft_layers_decay_by_either_name(prefix):
    plan = build(f'{SGD} layer_decay {{ decay: 0.5 layers: "{prefix}blocks" }}', adapted()).plan
    factors = {a.lr_factor for a in plan.assignments if "lora" in a.name}
    assert factors == {0.25, 0.5}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
    ],
)
def test_a_computed_weight_has_its_name_and_its_modules_type(change):
    change((model := make_model()).encoder)
    right = {f"encoder.{name}" for name, _ in model.encoder.named_parameters() if name != "bias"}
    assert owned_by_the_rule('regex_pattern: "encoder.weight"', model) == right
    assert owned_by_the_rule('module_type: "Linear"', model) > right


def tied_run(text, assigns_at=None, dtype=torch.float32, host=None, window=1):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1)).to(dtype)
    inner[2].weight, (rank, size) = inner[0].weight, rank_and_size()
    for step, batch in enumerate(BATCHES):
        if step == assigns_at:
            inner.load_state_dict(copy.deepcopy(inner.state_dict()), assign=True)
            assert inner[2].weight is not inner[0].weight
        if step == 0:
            model = wrap(inner, host)
            optimizer = build(text, model, f"gradient_accumulation_steps: {window}")
        optimizer.zero_grad()
        with model.no_sync() if host and (step + 1) % window else nullcontext():
            loss_of(model, batch[rank::size]).backward()
        if text == SGD and window == 1:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return inner.state_dict()


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name not in ("sgd", "muon")])
@pytest.mark.parametrize(("step", "dtype"), [(0, torch.bfloat16), (2, torch.float32)])
def test_parameters_on_one_memory_train_as_a_tie(name, step, dtype):
    text = optimizer_text(name, "lr: 0.05") + " ema {}"
    assert_same(tied_run(text, step, dtype), tied_run(text, None, dtype), 0)


@pytest.mark.parametrize("window", [1, 2])
def test_they_do_under_ddp_too_and_for_a_loop_that_clips(two_ranks, window):
    for weights in two_ranks(tied_run, SGD, 0, torch.float32, "ddp", window):
        assert_same(weights, tied_run(SGD, window=window))


def test_a_state_that_had_them_apart_loads():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    state = build(SGD, model).state_dict()
    model[1].weight.data = model[0].weight.data
    optimizer = tzopt.build(
        tzopt.loads(f"dense_optimizer {{ {SGD} }}"), model, params=model.parameters()
    )
    optimizer.load_state_dict(state)
    assert list(optimizer.params) == ["0.weight", "0.bias", "1.bias"]


def twins():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight.data = model[0].weight.data.fill_(1)
    return model


@pytest.mark.parametrize("change", [nn.Module.double, lambda model: model._apply(torch.clone)])
def test_they_stay_one_weight_through_a_cast_or_a_move(change):
    optimizer = build("sgd_optimizer { lr: 0.1 momentum: 0 }", model := twins())
    change(model)
    for _ in range(2):
        optimizer.zero_grad()
        (model[0].weight + 2 * model[1].weight).sum().backward()
        optimizer.step()
    assert [layer.weight[0, 0].item() for layer in model] == pytest.approx([0.4, 0.4])


def test_sharding_them_after_the_build_is_refused(one_rank):
    optimizer = build(SGD, model := twins())
    fully_shard(model)
    with pytest.raises(tzopt.ConfigError, match="tie them before you shard"):
        optimizer.step()


def test_pruning_that_is_made_permanent_reaches_the_average():
    layer = nn.Linear(4, 4, bias=False)
    optimizer = build(f"{SGD} ema {{}}", layer)
    prune.l1_unstructured(layer, "weight", 0.5)
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    expected = (layer.weight_orig * layer.weight_mask).detach()
    prune.remove(layer, "weight")
    with optimizer.averaged_weights():
        assert_same(layer.weight.detach(), expected)
