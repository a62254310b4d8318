"""Weights inside torchao's and bitsandbytes' tensor subclasses."""

import bitsandbytes
import pytest
import torch
from dense import assert_same, build, make_batches, train
from torch import nn
from torchao.prototype import quantized_training
from torchao.quantization import quantize_

import tzopt

BATCHES = make_batches(6)
ADAMW = "adamw_optimizer { lr: 0.01 }"
INT8 = quantized_training.int8_weight_only_quantized_training()
MIXED = quantized_training.int8_mixed_precision_training()


def make_model(how, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    if how == "nf4":  # and so frozen, as under QLoRA
        model[1] = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    else:
        quantize_(model.to(dtype)[1:2], how)
    return model


def output_after(model, optimizer, batches):
    train(model, optimizer, batches)
    return model(BATCHES[0][:, :4].to(model[0].weight.dtype)).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["adamw", "lion"])
def test_steps_far_below_one_level_of_int8_add_up(name, dtype):
    """Each of these moves a weight by the rate, under a constant gradient."""
    model = make_model(INT8, dtype)
    optimizer = build(f"{name}_optimizer {{ lr: 1e-4 }}", model)
    before = model[1].weight.dequantize().float()
    for _ in range(30):
        model[1].weight.grad = torch.ones(64, 64, dtype=dtype)
        optimizer.step()
    moved = before - model[1].weight.dequantize().float()
    assert moved.mean().item() == pytest.approx(30e-4, rel=0.1)


def test_a_subclass_that_only_wraps_its_values_trains_as_under_torch():
    theirs = torch.optim.AdamW((model := make_model(MIXED)).parameters(), 0.01, weight_decay=0)
    theirs.scale = lambda loss: loss
    expected = output_after(model, theirs, BATCHES[:2])
    model = make_model(MIXED)
    assert_same(output_after(model, build(ADAMW, model), BATCHES[:2]), expected, 1e-3)


@pytest.mark.parametrize(
    ("how", "dtype"), [(INT8, torch.bfloat16), (MIXED, torch.bfloat16), ("nf4", torch.float32)]
)
def test_a_resume_in_mid_window_is_exact(how, dtype, tmp_path):
    rest = 'gradient_accumulation_steps: 2 grad_clipping { clipping_type: "norm" }'
    old_model, model = make_model(how, dtype), make_model(how, dtype, seed=int(how != "nf4"))
    old, new = (build(f"{ADAMW} ema {{}}", each, rest) for each in (old_model, model))
    train(old_model, old, BATCHES[:3])
    tzopt.save_checkpoint(tmp_path / "run", old_model, old)
    tzopt.load_checkpoint(tmp_path / "run", model, new)
    assert_same(output_after(model, new, BATCHES[3:]), output_after(old_model, old, BATCHES[3:]), 0)


def test_a_4_bit_layer_that_cannot_take_the_saved_values_is_named(tmp_path):
    tzopt.save_checkpoint(tmp_path / "run", model := make_model("nf4"), build(ADAMW, model))
    offset = model[1].weight.quant_state.offset
    saved = offset.item()
    # It is saved in a text, which must keep its length to pass for the same shape.
    while offset.item() == saved or len(str(offset.item())) != len(str(saved)):
        offset += 0.001
    with pytest.raises(tzopt.CheckpointError, match="does not take back"):
        tzopt.load_checkpoint(tmp_path / "run", model, None)


def test_what_would_write_to_a_quantized_weight_is_refused():
    with pytest.raises(tzopt.ConfigError, match=r"`1\.weight` is quantized"):
        build(f"{ADAMW} half_precision: STOCHASTIC", make_model(INT8, torch.bfloat16))
