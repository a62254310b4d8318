"""`ema` with buffers, against torch's `AveragedModel`."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from dense import assert_same, build, ones, push
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.utils import prune
from torch.optim import swa_utils

import tzopt

SGD = "sgd_optimizer { lr: 0.1 }"
DATA = torch.randn(8, 8, 3, generator=torch.Generator().manual_seed(1)) + 2


def pair(buffers="true"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model, build(f"{SGD} ema {{ decay: 0.8 buffers: {buffers} }}", model)


def fit(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    with optimizer.averaged_weights():
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("buffers", [True, False])
def test_the_averaged_model_is_torchs(buffers):
    model, optimizer = pair(str(buffers).lower())
    average = swa_utils.get_ema_multi_avg_fn(0.8)
    theirs = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=buffers)
    optimizer.register_step_post_hook(lambda *_: theirs.update_parameters(model))
    ours, live = fit(model, optimizer, DATA), ("mask", "1.num_batches_tracked")
    assert_same(ours, theirs.module.state_dict() | {key: model.state_dict()[key] for key in live})


@pytest.mark.parametrize("buffers", ["true", "false"])
def test_leaving_undoes_all_that_happened_inside(buffers):
    model, optimizer = pair(buffers)
    fit(model, optimizer, DATA)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), optimizer.averaged_weights():
        swa_utils.update_bn(DATA, model)
        model[1].running_var = torch.zeros(3)
        nn.init.zeros_(model[0].bias)
        raise KeyError
    assert_same(model.state_dict(), before, 0)


@pytest.mark.parametrize("how", ["tzopt", "dcp", "torch", "helpers"])
def test_the_buffers_averages_resume(how, tmp_path):
    (model, optimizer), (new_model, new) = pair(), pair()
    fit(model, optimizer, DATA[:4])
    tzopt.save_checkpoint(tmp_path / "folder", model, optimizer)
    new_model.load_state_dict(model.state_dict())
    if how == "tzopt":
        tzopt.load_checkpoint(tmp_path / "folder", new_model, new)
    elif how == "dcp":
        dcp.load({"optimizer": new}, checkpoint_id=tmp_path / "folder")
    elif how == "torch":
        torch.save(optimizer.state_dict(), tmp_path / "file")
        new.load_state_dict(torch.load(tmp_path / "file", weights_only=True))
    else:
        set_optimizer_state_dict(new_model, new, get_optimizer_state_dict(model, optimizer))
    assert_same(fit(new_model, new, DATA[4:]), fit(model, optimizer, DATA[4:]), 0)


def test_autocasts_cache_never_shows_other_weights():
    model = ones(1, 1)
    optimizer = build("sgd_optimizer { lr: 0.25 momentum: 0 } ema { decay: 0.5 }", model)

    def seen():
        return nn.functional.linear(torch.ones(1), model.w).item()

    with torch.autocast("cpu"):
        assert seen() == 1
        push(optimizer, model.w, 1.0, 2)
        assert seen() == 0.5
        with optimizer.averaged_weights():
            assert seen() == 0.625
        assert seen() == 0.5


def test_what_would_spoil_the_average_is_reported():
    with pytest.warns(tzopt.ConfigWarning, match="95% of the average is still the first"):
        build(f"{SGD} ema {{ decay: 0.9999 }}", ones(1), num_steps=500)


def test_a_sparsifiers_mask_that_is_made_permanent_reaches_the_average():
    model = nn.Sequential(nn.Linear(3, 4, bias=False))
    optimizer, sparsifier = build(f"{SGD} ema {{}}", model), WeightNormSparsifier(0.5, (1, 1))
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()
    model(DATA[0]).sum().backward()
    optimizer.step()
    expected = model[0].weight.detach().clone()
    sparsifier.squash_mask()
    with optimizer.averaged_weights():
        assert_same(model[0].weight.detach(), expected)


def test_so_does_one_under_peft():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(3, 4)), lora)
    optimizer, layer = build(f"{SGD} ema {{}}", model), model.get_base_model()[0].lora_A.default
    prune.l1_unstructured(layer, "weight", 0.5)
    model(DATA[0]).sum().backward()
    optimizer.step()
    prune.remove(layer, "weight")
    expected = layer.weight.detach().clone()
    with optimizer.averaged_weights():
        assert_same(layer.weight.detach(), expected)
