"""The private names of torch that `tzopt/torch_internals.py` relies on are where they were."""

import torch
from dense import loss_of, make_batches, make_model, wrap
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tzopt import torch_internals as internals

(BATCH,) = make_batches(1)


def test_what_a_module_holds():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    assert isinstance(norm, internals.NORMS)
    assert list(internals.direct_parameters(norm)) == ["weight", "bias"]
    assert internals.direct_children(nn.Sequential(norm)) == {"0": norm}
    assert [*internals.persistent_buffer_names(norm)] == list(norm.state_dict())[2:]


def test_wrappers(one_rank):
    model = make_model()
    for wrapper in (torch.compile(model), checkpoint_wrapper(model), wrap(model, "ddp")):
        (name,) = {c.__name__ for c in type(wrapper).__mro__} & internals.WRAPPED_ATTRIBUTES.keys()
        assert getattr(wrapper, internals.WRAPPED_ATTRIBUTES[name]) is model


def test_hooks():
    class Ours:
        def __call__(self, *_):
            raise AssertionError("it was not removed")

    layer = nn.Linear(1, 1)
    layer.register_forward_pre_hook(Ours(), with_kwargs=True)
    layer.register_forward_hook(Ours())
    layer.weight.register_hook(Ours())
    internals.remove_hooks(layer, Ours)
    layer(torch.ones(1)).backward()
    optimizer = torch.optim.SGD(layer.parameters())
    for when in (
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(optimizer, f"register_{when}_hook")(print)
        assert internals.state_dict_hooks(optimizer, when) == [print]


def test_versions_and_backward_passes():
    weight, seen = torch.ones(1, requires_grad=True), set()
    weight.register_hook(lambda _: seen.add(internals.backward_pass_id()))
    for _ in range(2):
        weight.sum().backward()
    before = internals.version_of(weight)
    weight.detach().add_(1)
    assert (len(seen), internals.version_of(weight)) == (2, before + 1)
    assert internals.tensors_in({"a": (weight, 1)}) == [weight]


def test_the_active_ddp(one_rank):
    model, seen = wrap(make_model(), "ddp"), []
    model.module.register_forward_pre_hook(lambda *_: seen.append(internals.active_ddp()))
    loss_of(model, BATCH)
    assert seen == [model] and internals.active_ddp() is None


def test_a_call_after_the_backward_pass_follows_those_that_the_pass_has_queued():
    weight, order = torch.ones(1, requires_grad=True), []
    queue = torch.autograd.Variable._execution_engine.queue_callback
    weight.register_hook(lambda _: internals.after_backward(lambda: order.append("ours")))
    weight.register_hook(lambda _: queue(lambda: order.append("DDP's")))
    weight.sum().backward()
    assert order == ["DDP's", "ours"]


def test_a_ddp_under_join(one_rank):
    model = wrap(make_model(), "ddp")
    assert not internals.may_run_out(model)
    with model.join():
        assert internals.may_run_out(model)


def test_the_gradients_that_fsdp2_holds_back(one_rank):
    model = wrap(make_model(), "fsdp")
    modules = [model, model.encoder]
    assert internals.fsdp_rank_count(modules) == 1
    model.set_requires_gradient_sync(False)
    for settle in (internals.drop_fsdp_gradients, internals.reduce_fsdp_gradients):
        loss_of(model, BATCH).backward()
        assert internals.fsdp_holds_gradients(modules)
        assert not internals.fsdp_awaits_all_reduce(modules)
        settle(modules)
        assert not internals.fsdp_holds_gradients(modules)
    loss_of(plain := make_model(), BATCH).backward()
    torch.testing.assert_close(model.encoder.weight.grad.to_local(), plain.encoder.weight.grad)
    assert internals.dtensor_offset(model.encoder.weight) == (0, 0)


def test_sharded_tensors_and_stored_items(one_rank):
    halves = {(0, 0): torch.ones(2, 3), (2, 0): torch.ones(1, 3)}
    whole = internals.sharded_tensor(halves, [(at, t.shape, 0) for at, t in halves.items()], None)
    assert internals.is_sharded_tensor(whole) and whole.size() == (3, 3)
    place = internals.storage_info("file", 1, 2)
    assert (place.relative_path, place.offset, place.length) == ("file", 1, 2)
    internals.put_at(tree := {}, ("a", 1, "b"), 5)
    assert tree == {"a": [None, {"b": 5}]}
