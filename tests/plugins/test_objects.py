"""Plugins that keep more than tensors in `self.state` resume with a default load."""

import collections
import copy
import dataclasses
import enum
import random
import threading

import numpy
import pytest
import pytorch_optimizer
import torch
from dense import assert_same, build, make_batches, make_model, ones, push, train
from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingLinearWeight

import tzopt

BATCHES = make_batches(8)
Pair = collections.namedtuple("Pair", "first last")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass
class Mean:
    total: torch.Tensor
    count: int = 0

    def add(self, value):
        self.total, self.count = self.total + value, self.count + 1
        return self.total / self.count


@tzopt.register_optimizer("Hoarder")
class Hoarder(torch.optim.Optimizer):
    """Its update depends on each thing that it keeps."""

    def __init__(self, params, lr, scales=(1.0,)):
        super().__init__(params, {"lr": lr, "phase": Phase.EARLY})
        self.weights = [p.data for group in self.param_groups for p in group["params"]]
        self.scales, self.norms, self.is_warm = list(scales), collections.deque(maxlen=3), False
        self.noise, self.mean = torch.Generator().manual_seed(0), Mean(torch.zeros(()))
        self.sums, self.visits = {}, collections.defaultdict(int)
        self.inner = pytorch_optimizer.AdamP([p for g in self.param_groups for p in g["params"]])

    @torch.no_grad()
    def step(self):
        weights = iter(self.weights)
        for group in self.param_groups:
            for p in group["params"]:
                if not (state := self.state[p]):
                    state |= {"mean": Mean(torch.zeros_like(p)), "seen": {-1}}
                    state |= {"pair": Pair(p.grad.clone(), None), "gain": numpy.float32(1)}
                    state["inside"] = {"recent": collections.deque(maxlen=2)}
                state["inside"]["recent"].append(p.grad.clone())
                state["seen"].add(len(state["seen"]))
                state["gain"] *= numpy.float32(0.9)
                self.norms.append(p.grad.norm().item())
                self.sums[p] = self.sums.get(p, 0) + p.grad
                self.visits[id(p)] += 1
                move = state["mean"].add(p.grad) + sum(state["inside"]["recent"]) + self.sums[p]
                move += state["pair"].first * state["gain"] + self.mean.add(p.grad.sum())
                move += torch.rand((), generator=self.noise) + sum(self.norms) + self.is_warm
                size = group["phase"].value * len(state["seen"]) * self.visits[id(p)]
                next(weights).sub_(group["lr"] * self.scales[0] * move / size)
            group["phase"] = Phase.LATE
        self.is_warm = True
        self.inner.step()


def plugin(name, params=""):
    library = "" if name == "Hoarder" else 'library: "pytorch_optimizer"'
    return f'custom_optimizer {{ {library} type: "{name}" lr: 0.01 params: "{params}" }}'


def trained(model, optimizer, batches):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # Magma draws its masks
        return train(model, optimizer, batches)


def resume(text, old_model, old, how, folder, dtype=torch.float32):
    new = build(text, model := make_model().to(dtype))
    if how == "folder":
        tzopt.save_checkpoint(folder / "run", old_model, old)
        tzopt.load_checkpoint(folder / "run", model, new)
    else:  # as Trainer and Lightning do
        torch.save(old.state_dict(), folder / "file")
        model.load_state_dict(old_model.state_dict())
        new.load_state_dict(torch.load(folder / "file", weights_only=True))
    return model, new


# A deque in the state, an object there, an enum in the groups, and an attribute keyed by `id`.
@pytest.mark.parametrize("name", ["AdaShift", "Conda", "SCION", "Magma", "Hoarder"])
@pytest.mark.parametrize("how", ["folder", "file"])
def test_it_resumes_as_it_would_go_on_by_hand(name, how, tmp_path):
    params = {"keep_num": 2} if name == "AdaShift" else {}
    cls = getattr(pytorch_optimizer, name, Hoarder)
    theirs = cls((model := make_model()).parameters(), lr=0.01, **params)
    theirs.scale = lambda loss: loss
    expected = [trained(model, theirs, half) for half in (BATCHES[:4], BATCHES[4:])]
    text = plugin(name, "keep_num=2" * bool(params))
    old = build(text, old_model := make_model())
    assert_same(trained(old_model, old, BATCHES[:4]), expected[0], 0)
    assert_same(trained(*resume(text, old_model, old, how, tmp_path), BATCHES[4:]), expected[1])


def test_what_is_keyed_by_master_weights_resumes(tmp_path):
    old = build(text := plugin("Hoarder"), old_model := make_model().bfloat16())
    train(old_model, old, BATCHES[:4])
    resumed = resume(text, old_model, old, "folder", tmp_path, torch.bfloat16)
    assert_same(train(*resumed, BATCHES[4:]), train(old_model, old, BATCHES[4:]), 0)


def test_what_is_keyed_by_id_resumes_after_a_module_was_replaced(tmp_path):
    old = build(text := plugin("Magma"), old_model := make_model())
    trained(old_model, old, BATCHES[:2])
    old_model.decoder, _kept = torch.nn.Linear(5, 1), old_model.decoder
    trained(old_model, old, BATCHES[2:4])
    resumed = resume(text, old_model, old, "file", tmp_path)
    assert_same(trained(*resumed, BATCHES[4:]), trained(old_model, old, BATCHES[4:]), 0)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_load_takes_a_run_back(steps, tmp_path):
    optimizer = build(plugin("Hoarder"), model := make_model())
    train(model, optimizer, BATCHES[:steps])
    tzopt.save_checkpoint(tmp_path / "run", model, optimizer)
    first = train(model, optimizer, BATCHES[2:5])
    tzopt.load_checkpoint(tmp_path / "run", model, optimizer)
    assert_same(train(model, optimizer, BATCHES[2:5]), first, 0)


def test_an_attribute_that_only_holds_a_setting_follows_the_config(tmp_path):
    old = build(plugin("Hoarder"), old_model := make_model())
    train(old_model, old, BATCHES[:2])
    resumed = resume(plugin("Hoarder", "scales=[0.5]"), old_model, old, "file", tmp_path)
    assert not torch.equal(train(*resumed, BATCHES[2:3])[0], train(old_model, old, BATCHES[2:3])[0])


def test_a_checkpoint_cannot_choose_the_class_that_is_made():
    optimizer = build(plugin("Hoarder"), model := make_model())
    train(model, optimizer, BATCHES[:1])
    saved = optimizer.state_dict()
    mark, _, contents = saved["state"]["norm.bias"]["mean"]
    saved["state"]["norm.bias"]["mean"] = mark, "argparse.Namespace", contents
    with pytest.raises(tzopt.CheckpointError, match=r"`argparse\.Namespace`, which this custom"):
        optimizer.load_state_dict(saved)


@tzopt.register_optimizer("Opaque")
class Opaque(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["reduce"] = abs


def test_what_cannot_be_plain_data_is_named_before_training(tmp_path):
    with pytest.warns(tzopt.ConfigWarning, match="`Opaque` holds a `builtin_function"):
        optimizer = build('custom_optimizer { type: "Opaque" lr: 1 }', model := make_model())
    train(model, optimizer, BATCHES[:1])
    with pytest.raises(tzopt.CheckpointError, match="custom optimizer's state"):
        tzopt.save_checkpoint(tmp_path / "run", model, optimizer)
    tzopt.save_checkpoint(tmp_path / "run", model, optimizer, weights_only=False)
    tzopt.load_checkpoint(tmp_path / "run", model, optimizer, weights_only=False)
    assert optimizer.state[model.norm.bias]["reduce"] is abs


@tzopt.register_optimizer("InPairs")
class InPairs(torch.optim.SGD):
    def step(self):
        self.pairs = [(p, p.grad.clone()) for p in self.param_groups[0]["params"]]


def test_a_resume_that_would_lack_an_attribute_is_refused():
    optimizer = build(text := 'custom_optimizer { type: "InPairs" lr: 1 }', model := make_model())
    train(model, optimizer, BATCHES[:1])
    with pytest.warns(tzopt.ConfigWarning, match="has state in `pairs`"):
        saved = optimizer.state_dict()
    with pytest.raises(tzopt.ConfigError, match="would resume without its `pairs`"):
        build(text, model).load_state_dict(saved)
    build(text, model, 'allow: "changes-result"').load_state_dict(saved)


@tzopt.register_optimizer("Keeper")
class Keeper(torch.optim.SGD):
    """None of its attributes can be saved. Each step changes the one that `changes` names."""

    def __init__(self, params, lr, changes=""):
        super().__init__(params, lr)
        self.changes, self.lock, self.groups = changes, threading.Lock(), list(self.param_groups)
        self.python, self.numpy = random.Random(0), numpy.random.default_rng(0)

    def step(self):
        self.reduce, self.weights = abs, list(self.param_groups[0]["params"])
        if self.changes in ("python", "numpy"):
            getattr(self, self.changes).random()
        elif self.changes == "ages":
            self.ages = [(p, 1) for p in self.weights]
        elif self.changes == "rates":
            self.rates = (rate for rate in (1, 2))


@pytest.mark.parametrize("name", ["python", "numpy", "ages", "rates"])
def test_so_is_one_that_would_lack_a_change_that_holds_no_tensor(name):
    text = f"""custom_optimizer {{ type: "Keeper" lr: 1 params: "changes='{name}'" }}"""
    train(model := make_model(), optimizer := build(text, model), BATCHES[:1])
    with pytest.warns(tzopt.ConfigWarning, match=f"in `{name}`, in a form"):
        saved = optimizer.state_dict()
    with pytest.raises(tzopt.ConfigError, match=f"would resume without its `{name}`"):
        build(text, model).load_state_dict(saved)


def test_an_attribute_that_holds_nothing_new_is_no_loss():
    text = 'custom_optimizer { type: "Keeper" lr: 1 } linear_decay_learning_rate { decay_size: 9 }'
    train(model := make_model(), optimizer := build(text, model), BATCHES[:2])
    build(text, model).load_state_dict(optimizer.state_dict())


def test_a_pickled_deque_opens_by_default(tmp_path):
    """As released checkpoints have it in a plugin's state."""
    optimizer = build("sgd_optimizer { lr: 1 }", model := make_model())
    extra = {"losses": collections.deque([1, 2], maxlen=2)}
    tzopt.save_checkpoint(tmp_path / "run", model, optimizer, extra)
    losses = tzopt.load_checkpoint(tmp_path / "run", model, optimizer)["losses"]
    assert (losses, losses.maxlen) == (extra["losses"], 2)


@tzopt.register_optimizer("Ledger")
class Ledger(torch.optim.Optimizer):
    """It knows its parameters in each way but by `self.state`, and reads a mark on them."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.weights = [p for group in self.param_groups for p in group["params"]]
        self.inner, self.sums = torch.optim.Adam(self.weights, lr), {}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p in (p for p in self.weights if p.grad is not None):
            self.sums[id(p)] = self.sums.get(id(p), 0) + p.grad
            p -= self.defaults["lr"] * getattr(p, "lr_mul", 1) * self.sums[id(p)]


LEDGER = 'custom_optimizer { type: "Ledger" lr: 0.125 }'
CHANGES = {
    "thaw": lambda model: model.requires_grad_(),
    "assign": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "cast": lambda model: model.half(),
}


def kept_by_hand(gradients, lr_mul=1):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, weight.lr_mul = Ledger([weight], 0.125), lr_mul
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_what_it_keeps_by_parameter_follows_a_change_of_the_model(change, dtype):
    model = ones(2, dtype=dtype)
    model["late"] = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    optimizer = build(LEDGER, model)
    push(optimizer, model["w"], 1.0, times=2)
    CHANGES[change](model)
    optimizer.zero_grad()
    (model["late"].sum() - model["w"].sum()).backward()
    optimizer.step()
    assert_same(model["w"].float(), kept_by_hand([1, 1, -1]), 0.005)


def test_a_master_weight_has_the_marks_of_its_parameter():
    optimizer = build(LEDGER, model := ones(2, dtype=torch.bfloat16))
    model["w"].lr_mul = 3
    push(optimizer, model["w"], 1.0, times=2)
    assert_same(model["w"].float(), kept_by_hand([1, 1], lr_mul=3), 0.005)


def test_what_it_keeps_for_a_weight_inside_a_subclass_outlasts_each_step():
    model = ones(2)
    model["w"] = torch.nn.Parameter(Int8MixedPrecisionTrainingLinearWeight(torch.ones(2), None))
    optimizer = build(LEDGER, model)
    for _ in range(3):
        model["w"].grad = torch.ones(2)
        optimizer.step()
    assert_same(model["w"]._data, kept_by_hand([1, 1, 1]))
