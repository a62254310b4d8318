"""`compile: true`. The uncompiled formulas are the reference: other tests hold them to theirs."""

import shutil

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import tzopt
from tzopt.algorithms import compiled

SCHEDULE = "linear_decay_learning_rate { warmup_learning_rate: 0.01 warmup_size: 2 decay_size: 2 }"
MIXED = [(300, 256), (6, 4), (6, 4), (5,), (), (0, 3)]
MATRICES = [(6, 4), (6, 4)]


def trainer(optimizer, shapes, more="", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    model = nn.ParameterList(torch.randn(shape, generator=generator) for shape in shapes).to(dtype)
    text = f"dense_optimizer {{ {optimizer} {SCHEDULE} {more} }}"
    built = tzopt.build(tzopt.loads(text), model)

    def train(updates):
        for _ in range(updates):
            for weight in model:
                weight.grad = torch.randn(weight.shape, generator=generator).to(dtype)
            built.step()
        return [weight.detach() for weight in model]

    return train, built


def assert_trains_alike(optimizer, shapes, more="", dtype=torch.float32):
    train, _ = trainer(optimizer, shapes, f"{more} compile: true", dtype)
    train(1)
    with torch.compiler.set_stance("fail_on_recompile"):  # while the rate changes
        weights = train(4)
    torch.testing.assert_close(weights, trainer(optimizer, shapes, more, dtype)[0](5))


@pytest.fixture
def graphs(monkeypatch):
    """Traces as usual, but runs each graph as it is: making its code takes many seconds."""
    found = []

    def keep(graph, _):
        found.append(graph)
        return graph.forward

    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *args, **kwargs: real(*args, **kwargs, backend=keep)
    )
    compiled._compiled.cache_clear()
    yield found
    compiled._compiled.cache_clear()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_generated_code_trains_alike():
    assert_trains_alike("adabelief_optimizer { lr: 0.1 weight_decay: 0.3 }", MIXED)


@pytest.mark.parametrize(
    ("optimizer", "shapes"),
    [
        ("lion_optimizer { lr: 0.1 weight_decay: 0.3 }", MIXED),
        ("ftrl_optimizer { lr: 0.1 l1_reg: 0.1 }", MIXED),
        ("adam_optimizer { lr: 0.1 eps_style: TENSORFLOW amsgrad: true }", MIXED),
        ("lamb_optimizer { lr: 0.1 weight_decay: 0.3 }", [*MATRICES, (5,)]),
        ("lars_optimizer { lr: 0.1 weight_decay: 0.3 }", MATRICES),
        ("muon_optimizer { lr: 0.1 }", MATRICES),
        ("adafactor_optimizer { lr: 0.1 relative_step: false }", [*MATRICES, (5,)]),
    ],
)
def test_each_formula_is_traced_once_for_all_rates(graphs, optimizer, shapes):
    assert_trains_alike(optimizer, shapes)
    assert graphs


def test_muon_with_all_its_options_on_a_stack(graphs):
    switches = "full_precision equalize_rows polar_express renormalize cautious_decay adjust_decay"
    fields = " ".join(f"{name}: true" for name in switches.split())
    fields += " lr: 0.1 weight_decay: 0.3 ns_steps: 2 neuron_beta2: 0.9 row_blocks: [2, 1]"
    assert_trains_alike(f"muon_optimizer {{ {fields} }}", [(3, 9, 4)])


@pytest.mark.parametrize("mode", ["NATIVE", "MASTER_WEIGHTS", "STOCHASTIC"])
def test_with_half_precision(graphs, mode):
    assert_trains_alike(
        "lion_optimizer { lr: 0.1 }", MIXED, f"half_precision: {mode}", torch.bfloat16
    )


def test_a_checkpoint_is_the_same_either_way(graphs):
    lion = "lion_optimizer { lr: 0.1 }"
    (train, compiled_one), (_, plain) = (
        trainer(lion, MIXED, more) for more in ("compile: true", "")
    )
    train(2)
    plain.load_state_dict(compiled_one.state_dict())
    torch.testing.assert_close(plain.state_dict()["state"], compiled_one.state_dict()["state"])


def test_it_is_an_error_where_torch_would_not_compile(graphs):
    train, _ = trainer("lion_optimizer { lr: 0.1 }", MATRICES, "compile: true")
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="turned off"):
        train(1)


def test_a_failing_compiler_is_found_at_the_build(graphs):
    def broken(*_):
        raise RuntimeError("no compiler")

    compiled.try_compiler.cache_clear()
    with (
        torch.compiler.set_stance(force_backend=broken),
        pytest.raises(tzopt.ConfigError, match=r"unsupported.*`torch.compile` fails"),
    ):
        trainer("lion_optimizer { lr: 0.1 }", MATRICES, "compile: true")


def test_torchs_own_classes_have_nothing_to_compile():
    with pytest.warns(tzopt.ConfigWarning, match="torch's own classes"):
        tzopt.loads("dense_optimizer { adam_optimizer { lr: 0.1 } compile: true }")


def test_norms_over_shards_are_refused(one_rank):
    model = fully_shard(nn.Linear(4, 4, bias=False))
    config = tzopt.loads("dense_optimizer { muon_optimizer { lr: 0.1 } compile: true }")
    with pytest.raises(tzopt.ConfigError, match="needs the other ranks' shards"):
        tzopt.build(config, model)
