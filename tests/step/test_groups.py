"""What `param_groups` hold is what the update uses."""

import copy
from dataclasses import replace

import pytest
import torch
from dense import assert_same, by_hand, make_batches, make_model, train
from torch import nn

import tzopt
from tzopt.catalog.schedule import Schedule
from tzopt.compiler import build_recipe
from tzopt.diagnostics import Report, Source
from tzopt.distributed.declaration import Declaration
from tzopt.inventory import Inventory
from tzopt.resolve.read import read

BATCHES = make_batches(4)


def table_of_ones():
    return nn.Embedding.from_pretrained(torch.ones(1, 2), freeze=False, sparse=True)


def decay_alone(table, optimizer):
    optimizer.zero_grad()
    (0 * table(torch.tensor([0])).sum()).backward()
    optimizer.step()
    return table.weight[0, 0].item()


def with_warming_up(setting, text, model):
    """The setting rises from 0 to its value in four updates, which no config can say so far."""
    recipe = read(Source("", text)).recipe
    rule = replace(recipe.rules[0], varying=((setting, Schedule(warmup_size=4)),))
    return build_recipe(
        replace(recipe, rules=(rule,)), Inventory(model), [], Declaration(), Report()
    )


def test_any_dense_setting_can_follow_a_curve():
    model, text = make_model(), "dense_optimizer { adam_optimizer { lr: 0.1 beta1: 0.8 } }"

    def wired(model):
        optimizer, values = torch.optim.Adam(model.parameters(), 0.1), iter([0, 0.2, 0.4, 0.6])
        group = optimizer.param_groups[0]
        optimizer.register_step_pre_hook(lambda *_: group.update(betas=(next(values), 0.999)))
        return optimizer

    actual = train(model, with_warming_up("beta1", text, model), BATCHES)
    assert_same(actual, by_hand(wired, BATCHES))


def test_so_can_a_tables():
    table, text = table_of_ones(), "sparse_optimizer { adam_optimizer { lr: 1 weight_decay: 0.4 } }"
    optimizer = with_warming_up("weight_decay", text, table)
    assert [decay_alone(table, optimizer) for _ in range(3)] == pytest.approx([1, 0.9, 0.72])


@pytest.mark.parametrize("name", ["adam", "sgd", "rowwise_adagrad"])
def test_a_write_to_a_tables_group_takes_effect_or_is_reported(name):
    table = table_of_ones()
    config = tzopt.loads(f"sparse_optimizer {{ {name}_optimizer {{ lr: 0.1 }} }}")
    optimizer = tzopt.build(config, table)
    optimizer.param_groups[0]["weight_decay"] = 5.0
    if name == "adam":
        assert decay_alone(table, optimizer) == pytest.approx(0.5)
    else:
        with pytest.warns(tzopt.ConfigWarning, match="`weight_decay` of `sparse`, to no effect"):
            decay_alone(table, optimizer)


def test_the_relative_step_that_is_reported_is_used_after_a_reset():
    text = "dense_optimizer { adafactor_optimizer { relative_step: true warmup_init: true } }"
    old, new = (nn.Linear(size, 1, bias=False, dtype=torch.float64) for size in (2, 3))
    earlier, optimizer = (tzopt.build(tzopt.loads(text), model) for model in (old, new))
    old.weight.grad, new.weight.grad = torch.ones_like(old.weight), torch.ones_like(new.weight)
    for _ in range(99):
        earlier.step()
    optimizer.load_state_dict(earlier.state_dict(), reset_mismatched=True)
    assert optimizer.learning_rates() == {"dense": pytest.approx(1e-4)}
    expected = new.weight.detach() - 1e-4
    optimizer.step()
    assert_same(new.weight, expected, 1e-9)


def test_a_loop_that_would_undo_a_groups_lr_scale_is_reported():
    model, config = make_model(), tzopt.loads("dense_optimizer { sgd_optimizer { lr: 0.1 } }")
    optimizer = tzopt.build(config, model, params=[{"params": model.parameters(), "lr_scale": 0.5}])
    for group in optimizer.param_groups:
        group["lr"] = 0.1 * group.get("lr_scale", 1)
    with pytest.warns(tzopt.ConfigWarning, match="over its `lr_scale`"):
        train(model, optimizer, BATCHES)


def test_what_a_hook_saves_comes_back_from_a_folder(tmp_path):
    model, found = make_model(), []
    optimizer = tzopt.build(tzopt.loads("dense_optimizer { adam_optimizer { lr: 0.1 } }"), model)
    optimizer.register_state_dict_post_hook(lambda _, state: state.update(mine=torch.tensor(7)))
    optimizer.register_load_state_dict_pre_hook(lambda _, state: found.append(state.pop("mine")))
    tzopt.save_checkpoint(tmp_path, model, optimizer)
    tzopt.load_checkpoint(tmp_path, model, optimizer)
    assert found == [7]


def test_state_dict_hooks_fire_and_may_replace_the_state():
    model = make_model()
    optimizer = tzopt.build(tzopt.loads("dense_optimizer { adam_optimizer { lr: 0.1 } }"), model)
    start, fired = copy.deepcopy(optimizer.state_dict()), []
    train(model, optimizer, BATCHES)
    optimizer.register_state_dict_pre_hook(lambda _: fired.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"] and start)
    optimizer.register_load_state_dict_post_hook(lambda _: fired.append(optimizer.updates))
    optimizer.load_state_dict(optimizer.state_dict())
    assert fired == ["save", 0]


@pytest.mark.parametrize(
    ("optimizer", "of_block", "options", "same"),
    [
        ("rmsprop", "momentum: 0.9 centered: true", {"momentum": 0, "centered": False}, ""),
        ("muon", "renormalize: true", {"renormalize": False}, ""),
        ("adam", "eps: 1 eps_style: TENSORFLOW", {"eps_style": "TORCH"}, "eps: 1"),
        ("adam", "eps: 1", {"eps_style": "TENSORFLOW"}, "eps: 1 eps_style: TENSORFLOW"),
    ],
)
def test_a_callers_group_may_switch_what_the_class_lacks(optimizer, of_block, options, same):
    def trained(fields, options):
        torch.manual_seed(0)
        model = nn.Linear(4, 4, bias=False)
        config = tzopt.loads(f"dense_optimizer {{ {optimizer}_optimizer {{ lr: 0.1 {fields} }} }}")
        built = tzopt.build(config, model, params=[{"params": model.parameters(), **options}])
        for _ in range(3):
            model.weight.grad = torch.randn(4, 4)
            built.step()
        return model.weight.detach()

    assert_same(trained(of_block, options), trained(same, {}), 0)
