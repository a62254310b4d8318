"""What schedules count, and skipping spikes."""

import copy
import math

import pytest
import torch
from torch import nn

import tzopt

FALLING = "dense_optimizer { sgd_optimizer { lr: 1 momentum: 0 } linear_decay_learning_rate {} }"
FLAT = "dense_optimizer { sgd_optimizer { lr: 1 momentum: 0 } }"


class Loop:
    def __init__(self, text):
        self.model = nn.ParameterDict({"w": torch.zeros(2, dtype=torch.float64)})
        self.optimizer = tzopt.build(tzopt.loads(text), self.model)

    def moved(self, action):
        before = self.model.w[0].item()
        action()
        return before - self.model.w[0].item()

    def step(self, gradient=1.0, tokens=None):
        """How far the weight has moved."""
        self.optimizer.zero_grad()
        self.optimizer.scale(self.model.w[0] * gradient, tokens).backward()
        return self.moved(self.optimizer.step)

    def resumed(self, text, **options):
        other = Loop(text)
        other.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()), **options)
        return other


def test_under_steps_an_update_has_the_rate_of_its_windows_last_call():
    loop = Loop(f"schedule_unit: STEPS num_steps: 10 gradient_accumulation_steps: 3 {FALLING}")
    assert [loop.step() for _ in range(5)] == pytest.approx([0, 0, 0.8, 0, 0])
    assert loop.optimizer.learning_rates() == pytest.approx({"dense": 0.5})
    assert loop.moved(loop.optimizer.flush) == pytest.approx(0.6)
    assert [loop.step() for _ in range(5)] == pytest.approx([0, 0, 0.3, 0, 0.1])


@pytest.mark.parametrize(("unit", "rate"), [("", 0.8), ("schedule_unit: UPDATES", 0.9)])
def test_a_pipeline_counts_the_batches_that_are_skipped_too(unit, rate):
    loop = Loop(f"train_config {{ {unit} num_steps: 10 grad_scaler {{}} {FALLING} }}")
    assert [loop.step(g) for g in (1, math.nan, 1)] == pytest.approx([1, 0, rate])


def test_tokens_are_counted_over_windows_and_a_resume_but_not_in_a_skip():
    text = f"""schedule_unit: TOKENS num_tokens: {10**13} gradient_accumulation_steps: 2
        allow: "nonfinite" {FALLING}"""
    loop, tenth = Loop(text), 10**12
    batches = [(1, tenth), (1, 2 * tenth), (math.nan, tenth), (1, tenth), (1, 3 * tenth)]
    assert [loop.step(*batch) for batch in batches] == pytest.approx([0, 1, 0, 0, 0])
    loop = loop.resumed(text)
    assert [loop.step(1, tenth) for _ in range(3)] == pytest.approx([0.7, 0, 0.3])
    assert loop.optimizer.metrics()["tokens"] == 9 * tenth


def test_every_curve_counts_tokens_but_freezing_and_adafactors_own_rate_count_updates():
    loop = Loop("""schedule_unit: TOKENS dense_optimizer { sgd_optimizer { lr: 1 momentum: 0 }
        vary { setting: "lr_scale" segments { to: 0 size: 10000000000 } }
        part_optimizers { module: "w" frozen_updates: 1 } }""")
    assert [loop.step(1, 10**9) for _ in range(3)] == pytest.approx([0, 0.9, 0.8])
    own = "adafactor_optimizer { relative_step: true warmup_init: true }"
    loop = Loop(f"schedule_unit: TOKENS dense_optimizer {{ {own} }}")
    loop.step(1, 1000)
    assert loop.optimizer.learning_rates() == pytest.approx({"dense": 2e-6})


def test_tokens_that_are_not_known_are_refused():
    text = f"schedule_unit: TOKENS num_tokens: 100 {FALLING}"
    with pytest.raises(RuntimeError, match="weight=tokens"):
        Loop(text).step()
    with pytest.raises(tzopt.ConfigError, match="`num_tokens`"):
        Loop(f"schedule_unit: TOKENS num_steps: 100 {FALLING}")
    (old := Loop(FLAT)).step()
    with pytest.raises(tzopt.CheckpointError, match="did not count them"):
        old.resumed(text)
    assert old.resumed(text, restart_schedules=True).step(1, 5) == 1


@pytest.mark.parametrize("more", ["", "grad_scaler { init_scale: 4 }", "on_nonfinite: APPLY"])
def test_spikes_are_those_of_the_formula_also_across_a_resume(more):
    text = f"skip_spikes {{ window: 10 sigmas: 1.5 }} {more} {FLAT}"
    norms = torch.randn(80, generator=torch.Generator().manual_seed(0)).double().exp()
    norms[3] = 100  # before half a window is known
    loop, skips = Loop(text), 0
    for t, norm in enumerate(norms.tolist()):
        recent = norms[max(0, t - 10) : t]
        is_spike = t >= 5 and bool(norm > recent.mean() + 1.5 * recent.std())
        loop, skips = loop.resumed(text) if t % 7 == 0 else loop, skips + is_spike
        assert loop.step(norm) == pytest.approx(0 if is_spike else norm)
    metrics = loop.optimizer.metrics()
    assert metrics["skipped_updates"] == skips > 3 and metrics.get("loss_scale", 4) == 4


def test_a_steady_norm_is_no_spike_and_nan_does_not_blind_the_window():
    loop = Loop(f'skip_spikes {{ window: 6 }} allow: "nonfinite" max_skipped_updates: 1 {FLAT}')
    gradients = [0.1] * 7 + [math.nan, 5, 0.1]
    assert [loop.step(g) for g in gradients] == pytest.approx([0.1] * 7 + [0, 0, 0.1])


def test_the_end_of_freezing_is_no_spike_also_across_a_resume():
    rule = 'part_optimizers { module: "late" frozen_updates: 4 }'
    text = f"skip_spikes {{ window: 4 }} dense_optimizer {{ sgd_optimizer {{ lr: 1 }} {rule} }}"
    model = nn.ParameterDict({"w": torch.zeros(1), "late": torch.zeros(1)})
    optimizer = tzopt.build(tzopt.loads(text), model)
    for _ in range(6):
        state, optimizer = optimizer.state_dict(), tzopt.build(tzopt.loads(text), model)
        optimizer.load_state_dict(state)
        optimizer.zero_grad()
        (model.w + 100 * model.late).sum().backward()
        optimizer.step()
    assert optimizer.updates == 6


@pytest.mark.parametrize("more", ["", "on_nonfinite: APPLY"])
def test_a_tables_spike_is_skipped(more):
    table = nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, sparse=True)
    text = f"skip_spikes {{ window: 4 }} {more} sparse_optimizer {{ sgd_optimizer {{ lr: 1 }} }}"
    optimizer = tzopt.build(tzopt.loads(text), table)
    for size in (1, 1, 1, 1000):
        optimizer.zero_grad()
        (table(torch.tensor([0])).sum() * size).backward()
        optimizer.step()
    assert table.weight.item() == -3


def test_a_spike_leaves_no_mark_in_running_statistics():
    model, batch = nn.BatchNorm1d(1), torch.tensor([[1.0], [3.0]])
    optimizer = tzopt.build(tzopt.loads(f"skip_spikes {{ window: 4 }} {FLAT}"), model)
    for size in (1, 1, 1, 1000):
        optimizer.zero_grad()
        (model(batch * size).sum() * size).backward()
        optimizer.step()
    assert optimizer.updates == 3
    assert model.running_mean.item() == pytest.approx(2 * (1 - 0.9**3))


def test_muons_statistics_of_neurons_do_not_fit_other_row_blocks():
    model = nn.Linear(8, 8, bias=False)
    first, second = (
        tzopt.build(tzopt.loads(f"dense_optimizer {{ muon_optimizer {{ lr: 1 {more} }} }}"), model)
        for more in ("neuron_beta2: 0.9", "neuron_beta2: 0.9 row_blocks: [1, 1]")
    )
    model.weight.grad = torch.ones(8, 8)
    first.step()
    with pytest.raises(tzopt.CheckpointError, match="row_blocks"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), reset_mismatched=True)
    assert second.updates == 1 and not second.state[model.weight]["neuron_avg_sq"].any()
