"""Holds each file of configs/published to its source's formulas.

`t` counts updates from 0, `k` from 1, and `e` counts epochs from 0. No formula uses tzopt's code.
A file that counts tokens has its formulas in tokens.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

import tzopt
from tzopt.resolve.read import read

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "configs" / "published"
NAMES = sorted(path.stem for path in FOLDER.glob("*.config"))
TOLERANCE = 1e-6  # of a curve's peak
RUN = 12_340  # updates, for the files that leave the length to the data


class Formula(NamedTuple):
    value: Callable[[int], float]
    length: int
    turns: tuple[int, ...] = ()
    by_epoch: bool = False

    def points(self):
        near = {turn + i for turn in (0, *self.turns, self.length) for i in range(-3, 4)}
        spread = range(0, self.length, max(1, self.length // 400))
        return sorted(t for t in near.union(spread) if 0 <= t < self.length)


def between(start, end, x):
    """Half a cosine, as x goes from 0 to 1."""
    return start + (end - start) * math.sin(math.pi * x / 2) ** 2


def flat(value, length=1_000_000, by_epoch=False):
    return Formula(lambda t: value, length, by_epoch=by_epoch)


def ramp(peak, warmup):
    return Formula(lambda t: peak * min(1, t / warmup), 20_000, (warmup,))


def warm_cosine(peak, warmup, length, floor=0):
    def rate(t):
        if t < warmup:
            return peak * t / warmup
        return between(peak, floor, (t - warmup) / (length - warmup))

    return Formula(rate, length, (warmup,))


def tenths(peak, epochs, *drops):
    return Formula(lambda e: peak / 10 ** sum(e >= d for d in drops), epochs, by_epoch=True)


def nanogpt(t):
    return 6e-4 * (t + 1) / 2001 if t < 2000 else between(6e-4, 6e-5, (t - 2000) / 598_000)


def nanochat():
    length, fall = 2520, round(0.65 * 2520)

    def curve(value):
        return Formula(value, length, (40, 400, length - fall))

    def rate(peak):
        return curve(lambda t: peak * min((t + 1) / 40, 1, 0.05 + 0.95 * (length - t) / fall))

    def momentum(t):
        return min(0.85 + 0.12 * t / 400, 0.97, 0.9 + 0.07 * (length - t) / fall)

    peaks = {"transformer.h": 0.02, "lm_head": 0.008, "transformer.wte": 0.3, "value_embeds": 0.15}
    peaks |= {"resid_lambdas": 0.005, "x0_lambdas": 0.5}
    return {f"dense/{name}": rate(peak) for name, peak in peaks.items()} | {
        "dense": rate(0.2),
        "dense/transformer.h momentum": curve(momentum),
        "dense/transformer.h weight_decay": curve(lambda t: between(0.28, 0, t / length)),
    }


def olmo2():
    batch, warmup, end = 1024 * 4096, 8_388_608_000, 5 * 10**12

    def rate(earlier_tokens):
        tokens = earlier_tokens + batch
        if tokens < warmup:
            return 3e-4 * tokens / warmup
        return between(3e-4, 3e-5, min(1, (tokens - warmup) / (end - warmup)))

    return Formula(rate, 1_250_000 * batch, (warmup // 2, warmup, end))


def modernbert(tokens):
    """The source asks for this one batch late, as the file says."""
    return 8e-4 * min(1, 1e-10 + (1 - 1e-10) * tokens / 3e9)


def llama3(t):
    return 3e-4 * min((t + 1) / 200, 1, 1 - (t - 200) / 800)


def pythia(t):
    if t <= 1430:
        return 2.5e-4 * t / 1430
    return max(2.5e-5, between(2.5e-4, 0, (t - 1430) / 143_000))


def smollm2(t):
    return 5e-4 * min(t / 2000, 1, 1 - (t - 4_716_000) / 524_000)


def bert_lamb(t):
    done = (t + 1) / 7038
    return 6e-3 * (done / 0.2843 if done < 0.2843 else math.sqrt(1 - done))


def lora_plus(ratio):
    return Formula(lambda t: ratio * 5e-5 * (RUN - t) / RUN, RUN)


def resnet_a1(e):
    return 1e-5 + (5e-3 - 1e-5) * e / 5 if e < 5 else between(5e-3, 0, e / 600)


def dino():
    length, warmup = 100 * 2502, 10 * 2502

    def rate(t):
        if t < warmup:
            return 1e-3 * t / (warmup - 1)
        return between(1e-3, 1e-6, (t - warmup) / (length - warmup))

    curves = {"ema": Formula(lambda t: between(0.996, 1, t / length), length)}
    for rule in ("dense", "dense/.*last_layer.*"):
        curves[rule] = Formula(rate, length, (warmup,))
        curves[f"{rule} weight_decay"] = Formula(lambda t: between(0.04, 0.4, t / length), length)
    return curves


def simclr():
    images, batch = 1_281_167, 4096
    return warm_cosine(0.075 * math.sqrt(batch), 10 * images // batch, 100 * images // batch + 1)


def clip(t):
    return 5e-4 * (t + 1) / 2000 if t < 2000 else between(5e-4, 0, (t - 2000) / (RUN - 2000))


def one_cycle(start, middle, end):
    def value(t):
        x = t / RUN
        return between(start, middle, 4 * x) if x < 0.25 else between(middle, end, (4 * x - 1) / 3)

    return Formula(value, RUN, (RUN // 4,))


def conformer(t):
    k = t + 1
    return 2.5e-3 * min(k / 40_000, math.sqrt(40_000 / k))


def wav2vec2(t):
    if t < 8000:
        return 3e-5 * (0.01 + 0.99 * t / 8000)
    return 3e-5 * 0.05 ** (max(0, t - 40_000) / 40_000)


def openfold(t):
    if t <= 50_000:
        return 1e-3 * min(1, t / 1000)
    return 1e-3 * 0.95 ** (1 + (t - 50_000) // 50_000)


def debiased(decay, t):
    """The share of a debiased average that is older than its newest term."""
    return 1 - 1 / sum(decay**age for age in range(t + 1))


def mlperf_dlrm(t):
    k = t + 1
    if k < 49_315:
        return 24 * min(k, 2749) / 2750
    return max(1e-7, 24 * max(0, 1 - (k - 49_315) / 27_772) ** 2)


def shared(formula, *rules):
    return dict.fromkeys(rules, formula)


FASTAI_NORMS = (
    "dense/BatchNorm1d+BatchNorm2d+BatchNorm3d+LayerNorm"
    "+InstanceNorm1d+InstanceNorm2d+InstanceNorm3d"
)

RECAP_TOWERS = {
    "favorited": (8e-4, 5000),
    "good_clicked_convo_desc_favorited_or_replied": (1e-4, 2000),
    "good_clicked_convo_desc_v2": (2e-4, 1000),
    "negative_feedback_v2": (5e-4, 5000),
    "profile_clicked_and_profile_engaged": (3e-4, 1000),
    "replied": (1e-3, 1000),
    "replied_reply_engaged_by_author": (1e-4, 1000),
    "report_tweet_clicked": (1e-4, 3000),
    "retweeted": (1e-4, 1000),
    "video_playback_50": (3e-3, 1000),
}

# A key is a rule for its rate, "RULE SETTING" for a setting that varies, or "ema" for the average's
# decay. A plateau's formula is its rate with no cuts; the tests at the end make the cuts.
SOURCES = {
    "nanogpt": {"dense": Formula(nanogpt, 600_001, (2000,))},
    "nanochat": nanochat(),
    "olmo2": shared(olmo2(), "dense", "dense/Embedding"),
    "llama3": {"dense": Formula(llama3, 1000, (200,))},
    "pythia": {"dense": Formula(pythia, 143_000, (1430, 115_139))},
    "smollm2": {"dense": Formula(smollm2, 5_240_000, (2000, 4_716_000))},
    "modernbert": {"dense": Formula(modernbert, 1719 * 10**9, (10**9, 3 * 10**9))},
    "bert_lamb": {"dense": Formula(bert_lamb, 7038, (2000,))},
    "zephyr_sft": {"dense": warm_cosine(2e-5, math.ceil(RUN / 10), RUN)},
    "llama3_lora": {"dense": warm_cosine(3e-4, 100, RUN)},
    "lora_plus": {"dense": lora_plus(1)}
    | shared(lora_plus(80), "dense/.*lora_B.*", "dense/ndim<=1"),
    "resnet": {"dense": tenths(0.1, 90, 30, 60)},
    "resnet_a1": {"dense": Formula(resnet_a1, 600, by_epoch=True)},
    "mae_finetune": {"dense": warm_cosine(5e-4 * 1024 / 256, 5 * 1251, 100 * 1251, floor=1e-6)},
    "dino": dino(),
    "simclr": {"dense": simclr()},
    "detr": {"dense": tenths(1e-4, 300, 200), "dense/.*backbone.*": tenths(1e-5, 300, 200)},
    "detection_1x": {
        "dense": tenths(0.02, 12, 8, 11),
        "dense lr_scale": Formula(lambda t: min(1, 0.001 + 0.999 * t / 499), 2000, (499,)),
    },
    "clip": shared(Formula(clip, RUN, (2000,)), "dense", "dense/logit_scale"),
    "ddpm": {
        "dense": warm_cosine(1e-4, 500, RUN),
        "ema": Formula(lambda t: min(0.9999, 1 - (t + 1) ** -0.75), 300_000, (215_443,)),
    },
    "one_cycle": shared(one_cycle(1e-3 / 25, 1e-3, 1e-3 / 1e5), "dense", FASTAI_NORMS)
    | shared(one_cycle(0.95, 0.85, 0.95), "dense beta1", f"{FASTAI_NORMS} beta1"),
    "conformer": {"dense": Formula(conformer, 400_000, (40_000,))},
    "wav2vec2": {"dense": Formula(wav2vec2, 80_000, (8000, 40_000))},
    "conv_tasnet": {"dense": flat(1e-3)},
    "hifi_gan": {"dense": Formula(lambda e: 2e-4 * 0.999**e, 3100, by_epoch=True)},
    "openfold": {
        "dense": Formula(openfold, 210_000, (1000, 50_000, 100_000, 150_000, 200_000)),
        "ema": flat(0.999),
    },
    "mace": shared(
        Formula(lambda e: 0.01 if e < 1200 else 1e-3, 1500, (1200,), by_epoch=True),
        "dense",
        "dense/products",
        "dense/interactions[.].*(linear|skip_tp_full)[.]weight.*",
    )
    | {"ema": Formula(lambda t: min(0.99, (t + 2) / (t + 11)), 2000, (889,))},
    # The decoder's numbers and the 999 are the file's placeholders, so only their form is tested.
    "neuralgcm": {
        "dense": flat(1e-4),
        "dense/decoder": Formula(lambda t: 1e-4 * (t >= 1000), 2000, (1000,)),
        "ema": Formula(partial(debiased, 1 - 2 / (999 + 1)), 3000),
    },
    "mlperf_dlrm": shared(Formula(mlperf_dlrm, 80_000, (2750, 49_315, 77_087)), "dense", "sparse"),
    "mlperf_dcnv2": shared(flat(0.004), "dense", "sparse"),
    "wide_deep": shared(flat(0.001), "dense", "sparse")
    | shared(flat(min(0.005, 1 / math.sqrt(8))), "dense/wide.*", "sparse/wide.*"),
    "hstu": {"dense": flat(1e-3)},
    "recap": {"dense": ramp(1e-4, 1000)}
    | {f"dense/.*__is_{name}[.].*": ramp(*tower) for name, tower in RECAP_TOWERS.items()},
    "twhin": {"dense": flat(0.05), "sparse/user": flat(0.01), "sparse/tweet": flat(0.005)},
    "deepfm": {
        "dense": Formula(
            lambda t: max(1e-5, 1e-3 / 2 ** (t // 1000)), 20_000, tuple(range(1000, 9000, 1000))
        )
    },
    "fuxictr_dcnv2": {"dense": flat(1e-3)},
    "hugectr_wdl": {"dense": flat(1e-3, 2300)},
}


def recipe_of(name):
    """With a length, if the file needs one and has none."""
    recipe = read(FOLDER / f"{name}.config").recipe
    if recipe.is_fitted_to_steps and not recipe.steps:
        return read(
            FOLDER / f"{name}.config", [f"num_steps={RUN * recipe.accumulation_steps}"]
        ).recipe
    return recipe


def curves_of(recipe):
    """Every curve under its key in SOURCES, and whether it counts epochs."""
    for rule in recipe.rules:
        yield rule.name, rule.curve(), bool(rule.schedule and rule.schedule.by_epoch)
        for setting, varying in rule.varying:
            course = varying.course(rule.own_value(setting))
            yield f"{rule.name} {setting}", course, varying.by_epoch
    if average := recipe.averaging:
        varying = average.varying_decay
        decay = varying.course(average.decay) if varying else lambda t: average.decay
        yield "ema", lambda t: average.ramped(decay(t), t), bool(varying and varying.by_epoch)


def test_every_file_has_formulas_and_is_in_the_manual():
    assert sorted(SOURCES) == NAMES
    page = (ROOT / "docs/reference/published.md").read_text("utf-8")
    assert [name for name in NAMES if f"published/{name}.config)" not in page] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_file_is_clean_and_names_its_source(name):
    path = FOLDER / f"{name}.config"
    assert tzopt.check(path) == []
    assert "\n# Source: " in path.read_text("utf-8")


@pytest.mark.parametrize("name", NAMES)
def test_curves_are_the_sources(name):
    recipe = recipe_of(name)
    curves = list(curves_of(recipe))
    assert sorted(key for key, _, _ in curves) == sorted(SOURCES[name])
    for key, curve, by_epoch in curves:
        formula = SOURCES[name][key]
        assert by_epoch == formula.by_epoch, key
        expected = {t: formula.value(t) for t in formula.points()}
        within = pytest.approx(expected, rel=0, abs=TOLERANCE * max(expected.values()))
        assert {t: curve(t) for t in expected} == within, key
    rate = SOURCES[name]["dense"]
    assert (recipe.epochs if rate.by_epoch else recipe.length) in (None, rate.length)


@pytest.mark.parametrize("name", NAMES)
def test_a_header_asks_for_end_epoch_just_where_epochs_matter(name):
    text = (FOLDER / f"{name}.config").read_text("utf-8")
    assert ("end_epoch()`" in text) == recipe_of(name).needs_epochs


def test_one_cycle_decays_all_but_biases_and_fastais_norms():
    model = nn.Sequential(
        nn.Linear(2, 2),
        nn.PReLU(),
        nn.GroupNorm(1, 2),
        nn.BatchNorm1d(2),
        nn.InstanceNorm2d(2, affine=True),
        nn.LayerNorm(2),
    )
    optimizer = tzopt.build(tzopt.load(FOLDER / "one_cycle.config"), model.double(), num_steps=100)
    for weight in model.parameters():
        nn.init.ones_(weight)
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    decayed = [name for name, weight in model.named_parameters() if (weight < 1).all()]
    assert decayed == ["0.weight", "1.weight", "2.weight"]


def test_modernbert_slows_its_update_and_its_decay_at_a_spike():
    model = nn.Linear(1, 1).double()
    optimizer = tzopt.build(tzopt.load(FOLDER / "modernbert.config"), model)
    expected = torch.tensor([model.weight.item(), model.bias.item()], dtype=torch.float64)
    decay = torch.tensor([1e-5, 0], dtype=torch.float64)
    mean = square = tokens = 0
    for k, gradient in enumerate([1, -2, 1, 50, 1, 2], start=1):
        batch = k * 400_000_000
        optimizer.zero_grad()
        optimizer.scale(gradient * (model.weight + model.bias).sum(), weight=batch).backward()
        optimizer.step()

        mean = 0.9 * mean + 0.1 * gradient
        square = 0.98 * square + 0.02 * gradient**2
        size = math.sqrt(square / (1 - 0.98**k))
        rate = modernbert(tokens) / max(1, abs(gradient) / size)
        expected = expected * (1 - decay * rate / 8e-4) - rate * mean / (1 - 0.9**k) / (size + 1e-6)
        tokens += batch
    assert [model.weight.item(), model.bias.item()] == pytest.approx(expected.tolist(), abs=1e-12)


def follow(name, metrics):
    """Each rule's rate in each epoch, when every epoch ends with a report."""
    model = nn.ModuleDict(
        {"interactions": nn.ModuleDict({"linear": nn.Linear(1, 1)}), "products": nn.Linear(1, 1)}
    )
    optimizer = tzopt.build(tzopt.load(FOLDER / f"{name}.config"), model)
    for metric in metrics:
        yield from optimizer.learning_rates().values()
        optimizer.report(metric)
        optimizer.end_epoch()


def follow_torch(lr, metrics, **settings):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=lr)
    scheduler = ReduceLROnPlateau(optimizer, **settings)
    for metric in metrics:
        yield optimizer.param_groups[0]["lr"]
        scheduler.step(metric)


def stalling_losses(epochs, period):
    """They gain once in each period, and between those by less than the threshold."""
    return [0.9 ** (e // period) * (1 - 1e-7 * e) for e in range(epochs)]


def test_conv_tasnet_halves_until_torch_stops():
    losses = stalling_losses(200, period=20)
    expected = list(follow_torch(1e-3, losses, factor=0.5, patience=5))
    assert expected[-1] == 1e-3 / 2**16
    assert list(follow("conv_tasnet", losses)) == pytest.approx(expected, rel=TOLERANCE, abs=0)


def test_mace_follows_its_plateau_until_the_second_stage():
    losses = stalling_losses(1500, period=130)
    expected = [*follow_torch(0.01, losses[:1200], factor=0.8, patience=50), *[1e-3] * 300]
    assert expected[1199] < 1e-3
    for_three_rules = [rate for rate in expected for _ in range(3)]
    assert list(follow("mace", losses)) == pytest.approx(for_three_rules, rel=TOLERANCE, abs=0)


def test_fuxictr_cuts_at_each_evaluation_that_gains_too_little():
    scores = [0.3, 0.31, 0.3100005, 0.310002, 0.305, 0.32, 0.31, 0.33, 0.33, 0.34]
    expected, best = [1e-3], -math.inf
    for score in scores[:-1]:
        gained = score - best >= 1e-6
        best = score if gained else best
        expected.append(expected[-1] if gained else max(1e-6, expected[-1] / 10))
    assert expected[-1] == 1e-6
    assert list(follow("fuxictr_dcnv2", scores)) == pytest.approx(expected, rel=TOLERANCE, abs=0)
