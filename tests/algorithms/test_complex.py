"""A complex weight trains as two real ones do."""

import dense
import pytest
import torch
from torch import nn

import tzopt

SHAPES = [(3, 2), (3, 2), (4,), ()]
OPTIMIZERS = [
    *("lion_optimizer { lr: 0.1", "adabelief_optimizer { lr: 0.1", "lamb_optimizer { lr: 0.1"),
    *("lars_optimizer { lr: 0.1 eta: 0.5", "adam_optimizer { lr: 0.1 eps_style: TENSORFLOW"),
    "adagrad_optimizer { lr: 0.1 initial_accumulator_value: 1",
]
TEXTS = [f"{start} weight_decay: 0.1 }}" for start in OPTIMIZERS]
TEXTS += ["ftrl_optimizer { lr: 0.1 l1_reg: 0.1 initial_accumulator_value: 1 }"]
CLIP = "grad_clipping {{ clipping_type: '{}' max_gradient: 0.5 {} }}"


def as_real(weight):
    return torch.view_as_real(weight) if weight.is_complex() else weight


def trained(is_complex, inside, rest, folder):
    def start():
        torch.manual_seed(0)
        weights = [torch.randn(shape, dtype=torch.cfloat) for shape in SHAPES]
        model = nn.ParameterList(
            [*(w if is_complex else as_real(w) for w in weights), torch.ones(2)]
        )
        return model, dense.build(
            f"{inside} ema {{ decay: 0.5 }}", model, f"{rest} allow: 'nonfinite'"
        )

    model, optimizer = start()
    for step in range(8):
        if step == 3:
            tzopt.save_checkpoint(folder, model, optimizer)
            model, optimizer = start()
            tzopt.load_checkpoint(folder, model, optimizer)
        torch.manual_seed(step)
        optimizer.zero_grad()
        targets = [torch.randn_like(as_real(weight)) for weight in model]
        targets[0][0, 0, 1] *= torch.nan if step == 4 else 1  # in an imaginary part
        errors = (as_real(w) - target for w, target in zip(model, targets, strict=True))
        optimizer.scale(sum(error.square().sum() for error in errors)).backward()
        optimizer.step()
    assert optimizer.metrics()["skipped_updates"] == 1
    found = dense.weights_of(model)
    with optimizer.averaged_weights():
        return list(map(as_real, found + dense.weights_of(model)))


@pytest.mark.parametrize(
    ("inside", "rest"),
    [
        *((text, "") for text in TEXTS),
        (TEXTS[1], f"gradient_accumulation_steps: 2 {CLIP.format('norm', '')}"),
        (TEXTS[3], f"grad_scaler {{ init_scale: 8 }} {CLIP.format('value', '')}"),
        (TEXTS[1], CLIP.format("norm", "per_tensor: true")),
        (f"{TEXTS[0]} part_optimizers {{ min_ndim: 1 module: '2' clamp {{ max: 0.1 }} }}", ""),
    ],
)
def test_it_trains_as_two_real_ones(inside, rest, tmp_path):
    ours, right = (trained(kind, inside, rest, tmp_path / str(kind)) for kind in (True, False))
    dense.assert_same(ours, right)


def test_a_gradient_may_be_a_conjugate_view():
    model = dense.ones(1, dtype=torch.cfloat)
    model.w.grad = torch.tensor([3 + 4j]).conj()
    clip = CLIP.format("value", "")
    dense.build("lars_optimizer { lr: 1 }", model, clip).step()
    assert model.w.item() == 0.5 + 0.5j


@pytest.mark.parametrize("name", ["muon", "adafactor"])
def test_formulas_of_rows_and_columns_refuse_it(name):
    model = dense.ones(2, 2, dtype=torch.cfloat)
    config = tzopt.loads(f"dense_optimizer {{ {name}_optimizer {{ lr: 0.1 }} }}")
    with pytest.raises(tzopt.ConfigError, match=f"`{name}_optimizer` takes only real .* `w`"):
        tzopt.build(config, model)
    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer)
    model.w.grad = torch.ones_like(model.w)
    with pytest.raises(RuntimeError, match="complex parameter"):
        cls(model.parameters(), **arguments).step()
