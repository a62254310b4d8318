"""Any config, on any layout, stopped anywhere, equals one process that never stopped.

`make fuzz` tries many more seeds.
"""

import contextlib
import math
import os
import random
from typing import NamedTuple

import layouts
import pytest
import recommender
import torch
from optional import need_torchrec
from ranks import rank_and_size

import tzopt
from tzopt.catalog.choices import UpdateMode

SEEDS = int(os.environ.get("SEEDS", "0"))
STEPS = 7
OPTIMIZERS = [
    "adamw_optimizer { lr: RATE eps: 0.01 weight_decay: 0.1 }",
    "sgd_optimizer { lr: RATE weight_decay: 0.1 }",
    "lamb_optimizer { lr: RATE eps: 0.01 weight_decay: 0.1 }",
    "adabelief_optimizer { lr: RATE eps: 0.01 weight_decay: 0.1 }",
    'custom_optimizer { type: "NAdam" lr: RATE params: "eps=0.01, weight_decay=0.1" }',
]
CLIPPING = [
    'clipping_type: "norm" max_gradient: 0.3',
    'clipping_type: "norm" max_gradient: 0.1 norm_type: inf',
    'clipping_type: "norm" max_gradient: 0.05 per_tensor: true',
    'clipping_type: "value" max_gradient: 0.02',
]
RULES = [
    'module: "layers.0" frozen: true',
    'module: ["layers.0", "layers.1"] frozen: true',
    'module: "layers.3.up" lr_scale: 2 frozen_updates: 1',
    'module_type: "LayerNorm" adagrad_optimizer { lr: 0.01 eps: 0.01 } clamp { max: 1 }',
]
NANOCHAT = """equalize_rows: true polar_express: true renormalize: true neuron_beta2: 0.9
  cautious_decay: true adjust_decay: true"""
# At a resume these change no meaning, but the groups and the names of rules.
REWORDINGS = ['part_optimizers { module: "layers.2.down" lr_scale: 1 }', ""]


class Draw(NamedTuple):
    text: str
    """With RATE for the rate, and EDIT where a resume may add a rule."""
    before: str
    after: str
    stop: int
    edit: str
    halves_rate: bool
    bad_step: int | None
    weights: list[int] | None
    syncs: list[bool]
    waits: bool

    def config(self, layout, is_resumed):
        rate = "0.01" if is_resumed and self.halves_rate else "0.02"
        text = self.text.replace("RATE", rate).replace("EDIT", self.edit if is_resumed else "")
        with_dtensors = {"fsdp", "tensor", "sequence", *["experts"] * ("mixer" in text)}
        is_plain = layout and not with_dtensors & {*str(layout).split("+")}
        return text.replace("SHARDING", "enable_state_sharding: true" if is_plain else "")


def maybe(rng, *texts):
    return rng.choice(texts) if rng.random() < 0.5 else ""


def draw_muon(rng):
    """On matrices, stacks and convolutions. In bf16 it would magnify the order of a sum."""
    fields = f"{maybe(rng, 'row_blocks: [2, 1]')} {maybe(rng, NANOCHAT)}"
    muon = f"muon_optimizer {{ lr: RATE weight_decay: 0.1 full_precision: true {fields} }}"
    return maybe(rng, f'part_optimizers {{ regex_pattern: ".*(up|mixer).*" min_ndim: 2 {muon} }}')


def draw(seed, choices, has_tables=False):
    rng = random.Random(seed)
    window, clipping = rng.choice([1, 1, 2, 3]), maybe(rng, *CLIPPING)
    schedule = maybe(rng, "linear_decay_learning_rate {}", "plateau_learning_rate { patience: 0 }")
    dense = [
        rng.choice(OPTIMIZERS),
        schedule,
        maybe(rng, "ema { decay: 0.5 }"),
        maybe(rng, "SHARDING"),
    ]
    rest = [f"num_steps: {STEPS} gradient_accumulation_steps: {window}", 'allow: "nonfinite"']
    rest += [maybe(rng, "grad_scaler { init_scale: 8 growth_interval: 2 }")]
    rest += [maybe(rng, "track_grad_norms: true"), 'allow: "run-length"']
    weights = rng.choice([None, [rng.randrange(1, 9) for _ in range(STEPS)]])
    units = ["schedule_unit: STEPS"] + ["schedule_unit: TOKENS num_tokens: 500"] * bool(weights)
    rest += [maybe(rng, *units), maybe(rng, "skip_spikes { window: 4 sigmas: 0.5 }")]
    if has_tables:
        name = rng.choice(["sgd", "adagrad", "adam", "rmsprop"])
        rest += [f"sparse_optimizer {{ {recommender.SPARSE[name]} }}"]
        if clipping and "per_tensor" not in clipping and rng.random() < 0.5:
            clipping += " include_tables: true"
    else:
        dense += [
            maybe(rng, "no_decay {}"),
            maybe(rng, 'layer_decay { decay: 0.5 layers: "layers" }'),
        ]
        dense += [maybe(rng, *(f"part_optimizers {{ {rule} }}" for rule in RULES))]
        dense += [draw_muon(rng), "EDIT"]
    rest += [clipping and f"grad_clipping {{ {clipping} }}"]
    return Draw(
        text=f"dense_optimizer {{ {' '.join(dense)} }} {' '.join(rest)}",
        before=choices[seed % len(choices)],
        after=rng.choice(choices),
        stop=rng.randrange(STEPS),
        edit=rng.choice(REWORDINGS),
        halves_rate=not schedule and "LayerNorm" not in "".join(dense) and rng.random() < 0.5,
        bad_step=rng.choice([None, rng.randrange(STEPS)]),
        weights=weights,
        syncs=[window == 1 or rng.random() < 0.5 for _ in range(STEPS)],
        waits=rng.random() < 0.7,
    )


class TableJob:
    """As `layouts.Job`, for a recommender."""

    def __init__(self, text, placement, is_weighted):
        config, self.is_weighted = tzopt.loads(text), is_weighted
        self.stages = recommender.make_model(config, placement or "plain")
        self.optimizer = tzopt.build(config, self.stages)

    def step(self, batch, weight, syncs):
        rank, size = rank_and_size()
        self.optimizer.zero_grad()
        loss = self.stages(batch[rank::size])
        self.optimizer.scale(loss, weight * 4 / size if self.is_weighted else None).backward()
        self.optimizer.step()

    def weights(self):
        return recommender.weights_of(self.stages)


def batches_of(case, kind):
    if kind is TableJob:
        batches = recommender.make_batches(STEPS)
        for sample in batches[case.bad_step] if case.bad_step is not None else ():
            sample["target"] = math.nan
        return batches
    batches = layouts.make_batches(STEPS)
    if case.bad_step is not None:
        batches[case.bad_step][1, -1] = math.nan  # one row, and so on one rank
    return batches


def run(case, kind, folder=None):
    """On ranks if there is a folder to save in. In one process, the rate is edited in place."""
    job = kind(
        case.config(folder and case.before, False), folder and case.before, bool(case.weights)
    )
    for step, batch in enumerate(batches_of(case, kind)):
        if step == case.stop and folder:
            saving = tzopt.save_checkpoint(folder, job.stages, job.optimizer, wait=case.waits)
            if saving:
                saving.result()
            job = kind(case.config(case.after, True), case.after, bool(case.weights))
            tzopt.load_checkpoint(folder, job.stages, job.optimizer)
        elif step == case.stop and case.halves_rate:
            for group in job.optimizer.param_groups:
                group["lr"] /= 2 if group["name"].startswith("dense") else 1
        job.step(batch, case.weights and case.weights[step], case.syncs[step] or not folder)
        if job.optimizer.plan.recipe.plateaus and step % 2:
            job.optimizer.report(1.0)
    metrics = job.optimizer.metrics()
    found = {
        key: metrics.get(key) for key in ("updates", "skipped_updates", "loss_scale", "tokens")
    }
    found |= {"grad_norm": metrics["grad_norm"]} if math.isfinite(metrics["grad_norm"]) else {}
    # A fused kernel uses up its gradient, so a run that has one measures the dense gradients alone.
    found["is_fused"] = any(
        a.update is UpdateMode.IN_BACKWARD for a in job.optimizer.plan.assignments
    )
    found["dense_norm"] = metrics.get("grad_norm/dense", metrics["grad_norm"])
    found |= job.weights()
    with job.optimizer.averaged_weights() if "ema" in case.text else contextlib.nullcontext():
        return found | {f"{name} on average": weight for name, weight in job.weights().items()}


def check(case, kind, on_ranks, folder):
    right, seen = run(case, kind), set()
    dense_norm, _ = right.pop("dense_norm"), right.pop("is_fused")
    for found in on_ranks(run, case, kind, folder):
        _, is_fused = found.pop("dense_norm"), found.pop("is_fused")
        seen.update(found)
        expected = {name: right[name] for name in found}
        if is_fused and "grad_norm" in expected:
            expected["grad_norm"] = dense_norm
        torch.testing.assert_close(
            found, expected, rtol=1e-4, atol=1e-5, msg=lambda m: f"{m}\n{case}"
        )
    assert seen == right.keys()


@pytest.mark.parametrize("seed", range(SEEDS or 21))
def test_on_two_ranks(two_ranks, tmp_path, seed):
    check(draw(seed, layouts.ON_TWO), layouts.Job, two_ranks, tmp_path)


@pytest.mark.parametrize(("before", "after"), [("ddp", "pipeline"), ("tensor", "fsdp")])
def test_a_weighted_window_goes_on_with_another_share_of_the_batch(
    two_ranks, tmp_path, before, after
):
    text = f"gradient_accumulation_steps: 2 dense_optimizer {{ {OPTIMIZERS[1]} }}"
    weights, syncs = list(range(1, STEPS + 1)), [True] * STEPS
    case = Draw(text, before, after, 1, "", False, None, weights, syncs, True)
    check(case, layouts.Job, two_ranks, tmp_path)


def test_each_tensor_is_clipped_by_its_own_norm_among_both_kinds_of_experts(two_ranks, tmp_path):
    rule = 'part_optimizers { regex_pattern: ".*mixer.*" lr_scale: 2 }'
    text = f"dense_optimizer {{ {OPTIMIZERS[1]} {rule} }} grad_clipping {{ {CLIPPING[2]} }}"
    case = Draw(text, "experts", "experts", STEPS, "", False, None, None, [True] * STEPS, True)
    check(case, layouts.Job, two_ranks, tmp_path)


@pytest.mark.parametrize("seed", range(SEEDS // 2 or 8))
def test_on_four_ranks(four_ranks, tmp_path, seed):
    check(draw(10**6 + seed, layouts.ON_FOUR), layouts.Job, four_ranks, tmp_path)


@pytest.mark.parametrize("seed", range(SEEDS // 2 or 8))
def test_with_sharded_tables(two_ranks, tmp_path, seed):
    need_torchrec()
    placements = ["table_wise", "row_wise", "column_wise", "data_parallel"]
    check(draw(seed, placements, has_tables=True), TableJob, two_ranks, tmp_path)
