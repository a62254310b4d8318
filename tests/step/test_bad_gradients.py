"""NaN and infinity, exceptions in a step, ranks that disagree, and what `metrics()` says."""

import copy
import math

import pytest
import torch
from dense import assert_same, build, loss_of, make_batches, make_model, ones, push, train, wrap
from ranks import rank_and_size
from torch import nn

import tzopt

SGD = "sgd_optimizer { lr: 0.1 momentum: 0 }"
ADAM = "adam_optimizer { lr: 0.1 } linear_decay_learning_rate { decay_size: 9 } ema { decay: 0.5 }"
CLIP = 'grad_clipping { clipping_type: "norm" max_gradient: 1 }'
BATCHES = make_batches(4)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.ones(1, 4), freeze=False, sparse=True)
        self.w = nn.Parameter(torch.ones(9))

    def push(self, optimizer, dense, table):
        (dense * self.w.sum() + table * self.table(torch.tensor([0])).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return self.w[0].item(), self.table.weight[0, 0].item()


def mixed(rest, dense=SGD):
    model = Mixed()
    return model, build(dense, model, f"sparse_optimizer {{ sgd_optimizer {{ lr: 0.1 }} }} {rest}")


def with_a_bad_batch(host, policy, rest):
    """Only the last rank has it, and only in one value."""
    model, size = wrap(make_model(), host), rank_and_size()[1]
    optimizer = build(ADAM, model, f"on_nonfinite: {policy} {rest}")
    window = 2 if "accumulation" in rest else 1
    train(model, optimizer, BATCHES[:2])
    bad = BATCHES[0].clone()
    bad[size - 1, 0] = math.nan
    if policy == "RAISE":
        with pytest.raises(FloatingPointError, match="Nothing has changed"):
            train(model, optimizer, [bad] * window)
    else:
        train(model, optimizer, [bad, BATCHES[0]][:window])
    assert optimizer.metrics()["skipped_updates"] == (policy == "SKIP")
    return train(model, optimizer, BATCHES[2:])


@pytest.mark.parametrize("rest", ["", f"gradient_accumulation_steps: 2 {CLIP}"])
@pytest.mark.parametrize("policy", ["SKIP", "RAISE"])
@pytest.mark.parametrize("host", ["plain", "ddp", "fsdp"])
def test_a_bad_batch_leaves_no_trace(two_ranks, host, policy, rest):
    model = make_model()
    expected = train(model, build(ADAM, model, rest), BATCHES)
    run = two_ranks if host != "plain" else lambda work, *arguments: [work(*arguments)]
    for weights in run(with_a_bad_batch, host, policy, rest):
        assert_same(weights, expected, 1e-4)


@pytest.mark.parametrize("bad", [(math.nan, 1), (1, math.inf)])
def test_tables_and_dense_weights_skip_together(bad):
    model, optimizer = mixed("on_nonfinite: SKIP")
    assert model.push(optimizer, *bad) == (1, 1)
    assert model.push(optimizer, 1, 1) == pytest.approx((0.9, 0.9))


def test_too_many_skips_in_a_row_raise_and_the_count_resumes():
    model, rest = ones(1), "on_nonfinite: SKIP max_skipped_updates: 2"
    optimizer, resumed = build(SGD, model, rest), build(SGD, model, rest)
    for gradient in (math.nan, math.nan, 1, math.nan, math.nan):
        push(optimizer, model.w, gradient)
    resumed.load_state_dict(optimizer.state_dict())
    with pytest.raises(FloatingPointError, match="3 updates in a row"):
        push(resumed, model.w, math.nan)
    assert resumed.metrics()["skipped_updates"] == 5


def test_the_scale_has_a_floor_and_a_run_of_skips_ends():
    optimizer = build(SGD, model := ones(1), "grad_scaler {}")
    with pytest.warns(tzopt.ConfigWarning, match="is not finite in update 1"):
        push(optimizer, model.w, math.nan, 100)
    with pytest.raises(FloatingPointError, match="101 updates in a row"):
        push(optimizer, model.w, math.nan)
    assert optimizer.metrics()["loss_scale"] == 1e-4
    push(optimizer, model.w, 1.0)
    assert model.w.item() == pytest.approx(0.9)


def test_raise_lets_a_scaler_skip_until_its_floor():
    scaler = "on_nonfinite: RAISE grad_scaler { init_scale: 4 min_scale: 1 }"
    optimizer = build(SGD, model := ones(1), scaler)
    push(optimizer, model.w, math.inf, 2)
    with pytest.raises(FloatingPointError, match="`w`"):
        push(optimizer, model.w, math.inf)


@pytest.mark.parametrize("rest", ["", "on_nonfinite: RAISE"])
@pytest.mark.parametrize(("order", "gradient"), [(2, 1e30), (8, 1e6)])
def test_a_finite_gradient_whose_norm_overflows_is_clipped_rightly(order, gradient, rest):
    clip = f'grad_clipping {{ clipping_type: "norm" norm_type: {order} }}'
    optimizer = build(SGD, model := ones(256), f"{clip} {rest}")
    push(optimizer, model.w, gradient)
    assert model.w[0].item() == pytest.approx(1 - 0.1 / 256 ** (1 / order))
    assert optimizer.metrics()["grad_norm"] == pytest.approx(gradient * 256 ** (1 / order))


def test_under_apply_a_ruined_checkpoint_is_reported(tmp_path):
    optimizer = build(SGD, model := ones(2), f"on_nonfinite: APPLY {CLIP}")
    push(optimizer, model.w, math.nan)
    with pytest.warns(tzopt.ConfigWarning, match="`w` are not finite"):
        tzopt.save_checkpoint(tmp_path, model, optimizer)


class TestMetrics:
    def test_they_are_of_the_last_update(self):
        warmup = "constant_learning_rate { warmup_size: 2 }"
        optimizer = build(f"{SGD} {warmup}", model := ones(1))
        push(optimizer, model.w, 1.0, 2)
        counts = {"updates": 2, "skipped_updates": 0}
        assert optimizer.metrics() == counts | {"grad_norm": 1, "lr/dense": 0.05}

    def test_the_norm_is_unscaled_averaged_and_not_clipped(self):
        rest = f"gradient_accumulation_steps: 2 grad_scaler {{ init_scale: 8 }} {CLIP}"
        optimizer = build(SGD, model := ones(4), rest)
        for gradient in (2.0, 4.0):
            push(optimizer, model.w, gradient)
        assert (optimizer.metrics()["grad_norm"], optimizer.metrics()["loss_scale"]) == (6, 8)

    def test_tracking_gives_each_rules_norm(self):
        model, optimizer = mixed("track_grad_norms: true")
        model.push(optimizer, 1, 2)
        norms = {name: value for name, value in optimizer.metrics().items() if "norm" in name}
        assert norms == {"grad_norm": 5, "grad_norm/dense": 3, "grad_norm/sparse": 4}

    def test_the_norms_are_over_all_ranks(self, two_ranks):
        loss_of(model := make_model(), BATCHES[0]).backward()
        parts = {"grad_norm": model, "grad_norm/dense/encoder": model.encoder}
        for metrics in two_ranks(metrics_under_fsdp):
            for name, part in parts.items():
                norm = nn.utils.get_total_norm([p.grad for p in part.parameters()])
                assert metrics[name] == pytest.approx(norm.item())


def metrics_under_fsdp():
    model, rule = wrap(make_model(), "fsdp"), 'part_optimizers { module: "encoder" lr: 1 }'
    train(model, optimizer := build(f"{SGD} {rule}", model, "track_grad_norms: true"), BATCHES[:1])
    return optimizer.metrics()


@tzopt.register_optimizer("Failing")
class Failing(torch.optim.Adam):
    error = None

    def step(self, closure=None):
        error, Failing.error = Failing.error, None
        if error:
            self.state[self.param_groups[0]["params"][0]]["step"] = "half made"
            raise error
        return super().step(closure)


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_after_an_exception_the_next_update_is_right_and_says_so(error, window):
    plugin = 'custom_optimizer { type: "Failing" lr: 0.1 }'
    model, optimizer = mixed(f"gradient_accumulation_steps: {window}", plugin)
    Failing.error = error
    with pytest.raises(error):
        for _ in range(window):
            model.push(optimizer, -5, 5)
    with pytest.warns(tzopt.ConfigWarning, match="in the middle of its update"):
        optimizer.state_dict()
    with pytest.warns(tzopt.ConfigWarning, match="in the middle of its update"):
        ends = [model.push(optimizer, 1, 1) for _ in range(window)]
    assert ends[-1] == pytest.approx((0.9, 0.9)) and optimizer.updates == 1


def disagreeing(difference, host):
    rank, model = rank_and_size()[0], make_model()
    model = wrap(model, host) if host != "late ddp" else model
    lr = 0.1 + rank * (difference == "optimizers")
    text = f"sgd_optimizer {{ lr: {lr} }}"
    text += "linear_decay_learning_rate {}" if difference == "schedules" else ""
    optimizer = build(text, model, num_steps=10 + rank)
    model = wrap(model, "ddp") if host == "late ddp" else model
    if difference == "updates" and rank:
        state = copy.deepcopy(optimizer.state_dict())
        group = state["param_groups"][0]
        group["manifest"] = group["manifest"].replace('"updates": 0', '"updates": 3')
        optimizer.load_state_dict(state)
    try:
        train(model, optimizer, BATCHES[:1])
    except tzopt.ConfigError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("host", ["ddp", "late ddp", "fsdp"])
@pytest.mark.parametrize("difference", ["schedules", "optimizers", "updates"])
def test_ranks_that_differ_are_all_told(two_ranks, difference, host):
    assert all(difference in said for said in two_ranks(disagreeing, difference, host))


@pytest.mark.parametrize(("difference", "host"), [("none", "ddp"), ("optimizers", "plain")])
def test_but_not_where_it_cannot_matter(two_ranks, difference, host):
    assert two_ranks(disagreeing, difference, host) == ["", ""]
