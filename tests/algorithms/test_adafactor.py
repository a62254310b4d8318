"""Adafactor against transformers', and both of our dense algorithms on sharded parameters."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers.optimization
from torch.nn import Parameter
from torch.testing import assert_close

from tzopt.algorithms.adabelief import AdaBelief
from tzopt.algorithms.adafactor import Adafactor
from tzopt.model import batches

DEFAULTS = {
    "lr": 0.05,
    "scale_parameter": False,
    "relative_step": False,
    "warmup_init": False,
    "clip_threshold": 1.0,
    "decay_rate": -0.8,
    "eps1": 1e-30,
    "eps2": 1e-3,
    "weight_decay": 0.0,
}
RELATIVE = {"lr": None, "relative_step": True}
EVERYTHING = {"scale_parameter": True, "beta1": 0.9, "clip_threshold": 0.5, "weight_decay": 0.1}
RECIPES = {
    "fine-tuning": {},
    "pre-training": RELATIVE | {"scale_parameter": True, "beta1": 0.0},
    "warmup": RELATIVE | {"warmup_init": True},
    "large epsilons": {"eps1": 0.3, "eps2": 2.0, "scale_parameter": True, "decay_rate": -0.5},
    "everything": EVERYTHING,
}
SHAPES = [(), (1,), (301,), (1, 5), (5, 1), (37, 7), (2, 150), (9, 4, 5), (7, 3, 2, 4)]
EXACTLY = {"rtol": 0, "atol": 0}


def adafactor(params, **changes):
    return Adafactor(params, **DEFAULTS | changes)


def reference(params, **changes):
    settings = DEFAULTS | changes
    eps = settings.pop("eps1"), settings.pop("eps2")
    return transformers.optimization.Adafactor(params, eps=eps, **settings)


def noise(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def train(optimizer, gradient=noise, seeds=range(1, 6)):
    """Step `optimizer` once a seed, and return its parameters."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        for param in params:
            param.grad = gradient(param.shape, seed).to(param)
        optimizer.step()
    return params


def fresh(shapes=SHAPES, dtype=torch.float32):
    return [Parameter(noise(shape).to(dtype)) for shape in shapes]


@pytest.fixture(params=["whole", "in chunks"])
def either_way(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(batches, "_CPU_BATCH", 32)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_and_state_equal_transformers(recipe, dtype, tolerance):
    ours = adafactor(fresh(dtype=dtype), **RECIPES[recipe])
    theirs = reference(fresh(dtype=dtype), **RECIPES[recipe])
    for param, expected in zip(train(ours), train(theirs), strict=True):
        assert_close(param, expected, rtol=tolerance, atol=tolerance)
        state = theirs.state[expected]
        state["step"] = torch.tensor(state["step"])
        del state["RMS"]
        assert_close(ours.state[param], state, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("recipe", RECIPES)
def test_parameters_of_one_shape_keep_their_own_norms(recipe):
    def trained(build):
        shapes = [(), (3,), (2, 5), (2, 2, 3)] * 3
        params = [Parameter(noise(shape, n).double() * n) for n, shape in enumerate(shapes)]
        optimizer = build(params, **RECIPES[recipe])
        for step in range(4):
            for n, param in enumerate(params):
                param.grad = noise(param.shape, 20 * step + n).double() * (n + 1) ** step
            optimizer.step()
        return params

    assert_close(trained(adafactor), trained(reference), rtol=1e-11, atol=1e-11)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("shape", [(6, 5), (7, 5), (1500, 768), (1501, 768), (3, 300_000)])
def test_two_threads_equal_transformers(shape):
    ours, theirs = (
        train(build(fresh([shape], torch.float64)), seeds=[1, 2])
        for build in (adafactor, reference)
    )
    assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


def idle_row_and_column(shape, seed):
    # The square of 1e-24 underflows, yet that weight's update is large enough to be clipped.
    grad = noise(shape, seed)
    grad[0], grad[..., 0] = 0, 0
    grad.view(-1)[0] = 1e-24
    return grad


@pytest.mark.parametrize(
    "gradient",
    [
        *(
            pytest.param(lambda shape, seed, s=scale: s * noise(shape, seed), id=f"{scale:g}")
            for scale in (0, 1e-30, 1e-20, 1e-15, 1e-8, 1e17, 1e25)
        ),
        idle_row_and_column,
    ],
)
def test_extreme_gradients_behave_as_in_transformers(gradient):
    def trained(build):
        # From zero, so that the smallest update is not lost in the weight.
        return train(build([Parameter(torch.zeros(s)) for s in [(9,), (6, 5)]]), gradient, [1, 1])

    assert_close(trained(adafactor), trained(reference), rtol=1e-5, atol=0, equal_nan=True)


def test_an_idle_row_beside_huge_gradients_stays_put():
    (param,) = fresh([(2, 3)])
    train(adafactor([param]), lambda *_: torch.tensor([[0.0] * 3, [1e12] * 3]), [1])
    assert_close(param.detach(), noise((2, 3)) - torch.tensor([[0], [0.05]]))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_equals_transformers_and_resumes_bit_for_bit(dtype):
    ours = adafactor(fresh(dtype=dtype), **EVERYTHING)
    params = train(ours)
    assert_close(params, train(reference(fresh(dtype=dtype), **EVERYTHING)))

    resumed = adafactor(copy.deepcopy(params))
    resumed.load_state_dict(ours.state_dict())
    assert_close(train(resumed), train(ours), **EXACTLY)
    assert_close(resumed.state_dict()["state"], ours.state_dict()["state"], **EXACTLY)
    assert resumed.state_dict()["state"][0]["exp_avg"].dtype == torch.float32


@pytest.mark.usefixtures("either_way")
def test_strides_do_not_matter_and_gradients_are_kept():
    def transposed(shape, seed=0):
        return noise(shape, seed).mT.contiguous().mT

    shapes = [(37, 7), (9, 4, 5)]
    params = train(adafactor([Parameter(transposed(s)) for s in shapes], **EVERYTHING), transposed)
    assert_close(params, train(reference(fresh(shapes), **EVERYTHING)))
    assert_close([param.grad for param in params], [noise(s, 5) for s in shapes], **EXACTLY)


def test_follows_transformers_through_t5_training():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=1, decoder_start_token_id=0
    )
    start = transformers.T5ForConditionalGeneration(config).eval()
    data = torch.randint(1, 32, (20, 4, 6))

    def losses(build):
        model = copy.deepcopy(start)
        optimizer = build(model.parameters(), lr=0.01)
        for batch in data:
            optimizer.zero_grad()
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(adafactor)) == pytest.approx(list(losses(reference)), abs=1e-4)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (2, 0, 3)])
def test_an_empty_parameter_keeps_finite_state(shape):
    optimizer = adafactor(fresh([shape]), **EVERYTHING)
    (param,) = train(optimizer)
    assert all(value.isfinite().all() for value in optimizer.state[param].values())


def test_a_step_reads_no_value_back_from_the_device():
    train(adafactor([Parameter(torch.empty(s, device="meta")) for s in SHAPES], **EVERYTHING))


@pytest.mark.parametrize("beta1", [None, 0.5])
def test_other_keys_of_a_group_mean_nothing_to_it(beta1):
    ours, theirs = (
        train(make([{"params": fresh(), "betas": (0.9, 0.99), 0: "depth"}], beta1=beta1))
        for make in (adafactor, reference)
    )
    assert_close(ours, theirs)


def test_rate_zero_keeps_the_bits_even_with_momentum_under_way():
    optimizer = adafactor(fresh(), **EVERYTHING)
    before = copy.deepcopy(train(optimizer))
    optimizer.param_groups[0]["lr"] = 0.0
    assert_close(train(optimizer), before, **EXACTLY)


def test_relative_step_reports_the_next_rate_and_never_reads_it():
    param = Parameter(torch.zeros((), dtype=torch.float64))
    optimizer = adafactor([param], lr=9.0, relative_step=True, warmup_init=True, lr_scale=2.0)
    (group,) = optimizer.param_groups
    assert group["lr"] == pytest.approx(2e-6)
    group["lr"] = 9.0
    train(optimizer, lambda *_: torch.ones(()), [1])
    assert (param.item(), group["lr"]) == pytest.approx((-2e-6, 4e-6))

    optimizer.state[param]["step"].fill_(39_998)
    train(optimizer, seeds=[1])
    assert group["lr"] == pytest.approx(2 / 200)


def test_relative_step_counts_each_parameters_own_updates():
    def trained(build):
        early, late = fresh([(3, 2), (3, 2)], torch.float64)
        optimizer = build([early, late], **RECIPES["warmup"])
        early.grad = torch.ones_like(early)
        optimizer.step()
        return train(optimizer)

    assert_close(trained(adafactor), trained(reference), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"lr": None}, "has no rate"), ({"warmup_init": True}, "needs relative_step")],
)
def test_refuses_a_group_whose_rate_is_unclear(changes, message):
    with pytest.raises(ValueError, match=message):
        adafactor([{"params": fresh(), **changes}])


@pytest.mark.skipif(not dist.is_available(), reason="torch was built without distributed")
def test_two_ranks_equal_one_and_their_checkpoint_reshards(two_ranks, tmp_path):
    two_ranks(compare_in_small_blocks, tmp_path)


def compare_in_small_blocks(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "_CPU_BATCH", 63)
        compare_sharded_with_whole(folder)


def compare_sharded_with_whole(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    line = dist.init_device_mesh("cpu", (2,))
    grid = dist.init_device_mesh("cpu", (1, 2))
    # Even, uneven and empty shards; two are stacked, and one rank cuts 19 rows into blocks.
    shapes = [(1,), (5,), (4, 3), (4, 3), (19, 7), (1, 6), (3, 4, 5), (1, 3, 1)]

    def fsdp():
        model = torch.nn.Module()
        for index, param in enumerate(fresh(shapes)):
            model.register_parameter(f"weight{index}", param)
        return list(fully_shard(model, mesh=line).parameters())

    def placed(mesh, placements):
        return [Parameter(distribute_tensor(p.data, mesh, placements(p))) for p in fresh(shapes)]

    def adabelief(params):
        return AdaBelief(params, lr=0.05, betas=(0.9, 0.99), eps=0, eps_root=1e-9, weight_decay=0.1)

    def spread(grad, param):
        if param.placements == (Replicate(),):
            return DTensor.from_local(grad / 2, line, [Partial()])
        return distribute_tensor(grad, param.device_mesh, param.placements, src_data_rank=None)

    def gathered(state):
        return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}

    for name, build in ("belief", adabelief), ("factor", lambda p: adafactor(p, **EVERYTHING)):
        whole = build(fresh(shapes))
        expected = train(whole, seeds=[1, 2])
        layouts = {
            "fsdp": fsdp(),
            "last axis": placed(line, lambda p: [Shard(p.ndim - 1)]),
            "hybrid": placed(grid, lambda p: [Replicate(), Shard(max(0, p.ndim - 2))]),
            "replicated": placed(line, lambda p: [Replicate()]),
        }
        for layout, params in layouts.items():
            optimizer = build(params)
            for seed in 1, 2:
                for param in params:
                    param.grad = spread(noise(param.shape, seed), param)
                optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            for param, twin in zip(params, expected, strict=True):
                assert_close(param.full_tensor(), twin)
                assert_close(gathered(optimizer.state[param]), whole.state[twin])

            checkpoint = folder / name / layout
            dcp.save(optimizer.state_dict()["state"], checkpoint_id=checkpoint)
            group = whole.param_groups[0]
            loaded = {i: whole.initial_state(param, group) for i, param in enumerate(expected)}
            dcp.load(loaded, checkpoint_id=checkpoint)
            assert_close(loaded, whole.state_dict()["state"])
