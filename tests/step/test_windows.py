"""Accumulation: weights, windows that are not full, and micro-batches without gradient sync."""

import contextlib
import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from dense import (
    adam,
    assert_same,
    build,
    by_hand,
    loss_of,
    make_batches,
    make_model,
    ones,
    push,
    weights_of,
    wrap,
)
from ranks import rank_and_size
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import tzopt

REDUCE_SCATTER = "reduce_scatter_" + (
    "single" if hasattr(dist, "reduce_scatter_single") else "tensor"
)
SGD = "sgd_optimizer { lr: 0.1 momentum: 0 }"
ADAM = "adam_optimizer { lr: 0.1 }"
BATCHES = make_batches(3, size=12)


def with_weights(host, window):
    """Each batch is cut into uneven pieces, and one of them is empty."""
    model, (rank, size) = wrap(make_model(), host), rank_and_size()
    rest = f"gradient_accumulation_steps: {window} grad_scaler {{ init_scale: 8 }}"
    optimizer = build(ADAM, model, rest)
    sizes = {1: [12], 2: [9, 3], 4: [5, 0, 1, 6]}[window * size]
    for batch in BATCHES:
        for piece in batch.split(sizes)[rank::size]:
            loss = optimizer.scale(loss_of(model, piece), weight=torch.tensor(len(piece)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize(
    ("host", "window"), [("plain", 1), ("plain", 4), ("ddp", 1), ("ddp", 2), ("fsdp", 2)]
)
def test_weights_give_the_gradient_of_the_whole_batch(two_ranks, host, window):
    ends = (
        [with_weights(host, window)] if host == "plain" else two_ranks(with_weights, host, window)
    )
    assert_same(ends, [by_hand(adam, BATCHES)] * len(ends), 1e-4)


class TestWeights:
    @staticmethod
    def weighted(optimizer, model, gradient, weight):
        optimizer.zero_grad()
        optimizer.scale(model.w.sum() * gradient, weight=weight).backward()
        optimizer.step()

    @pytest.mark.parametrize("window", [1, 2])
    def test_a_total_of_zero_makes_no_update(self, window):
        optimizer = build(ADAM, model := ones(1), f"gradient_accumulation_steps: {window}")
        for _ in range(window):
            self.weighted(optimizer, model, math.nan, 0)
        assert (optimizer.updates, model.w.item()) == (0, 1)

    def test_the_nan_of_an_empty_mean_and_a_discarded_pass_count_for_nothing(self):
        optimizer = build(SGD, model := ones(1), "gradient_accumulation_steps: 2")
        self.weighted(optimizer, model, math.nan, 0)
        optimizer.scale(model.w.sum(), weight=100).backward()
        self.weighted(optimizer, model, 2.0, 3)
        assert model.w.item() == pytest.approx(0.8)

    def test_an_empty_first_micro_batch_does_not_overflow_fp16(self):
        model, rest = ones(1, dtype=torch.float16), "gradient_accumulation_steps: 2"
        optimizer = build(f"{SGD} half_precision: MASTER_WEIGHTS", model, rest)
        for weight in 0, 40_000:
            self.weighted(optimizer, model, 5.0, weight)
        assert model.w.item() == 0.5

    def test_misuse_is_refused(self):
        optimizer = build(SGD, model := ones(1), "gradient_accumulation_steps: 2")
        with pytest.raises(ValueError, match="`weight` is -1"):
            self.weighted(optimizer, model, 1.0, -1)
        self.weighted(optimizer, model, 1.0, 3)
        with pytest.raises(RuntimeError, match="every micro-batch"):
            self.weighted(optimizer, model, 1.0, None)

    def test_a_tables_own_clipping_is_refused(self):
        table = nn.Embedding(1, 1, sparse=True)
        text = "sparse_optimizer { sgd_optimizer { lr: 1 gradient_clipping: true } }"
        optimizer = tzopt.build(tzopt.loads(f"{text} gradient_accumulation_steps: 2"), table)
        with pytest.raises(RuntimeError, match="`gradient_clipping`"):
            optimizer.scale(table.weight.sum(), weight=1)


class TestPartialWindows:
    FLUSH = "gradient_accumulation_steps: 4 partial_window: FLUSH"

    def test_flush_applies_the_windows_own_mean_once(self):
        optimizer = build(SGD, model := ones(1), "gradient_accumulation_steps: 4")
        for gradient in (1.0, 2.0, 6.0):
            push(optimizer, model.w, gradient)
        optimizer.flush()
        optimizer.flush()
        assert (optimizer.updates, model.w.item()) == (1, pytest.approx(0.7))

    def test_flush_does_not_lose_a_backward_pass(self):
        push(optimizer := build(SGD, model := ones(1), self.FLUSH), model.w, 1.0)
        model.w.sum().backward()
        with pytest.raises(RuntimeError, match=r"call `step\(\)` first"):
            optimizer.flush()

    def test_schedules_count_the_updates_at_the_ends_of_epochs(self):
        text, rest = f"{SGD} linear_decay_learning_rate {{}}", "num_steps: 10 num_epochs: 2"
        optimizer = build(text, model := ones(1), f"{self.FLUSH} {rest}")
        for _ in range(2):
            push(optimizer, model.w, 1.0, 5)
            optimizer.end_epoch()
        assert optimizer.updates == optimizer.plan.updates == 4
        assert model.w.item() == pytest.approx(1 - 0.1 * (1 + 0.75 + 0.5 + 0.25))

    def test_the_last_of_num_steps_updates_after_a_resume_too(self):
        model, rest = ones(1), f"{self.FLUSH} num_steps: 7"
        first, second = build(SGD, model, rest), build(SGD, model, rest)
        push(first, model.w, 1.0, 4)
        second.load_state_dict(first.state_dict())
        push(second, model.w, 1.0, 3)
        assert (second.updates, model.w.item()) == (2, pytest.approx(0.8))

    def test_the_update_at_the_end_of_an_epoch_takes_groups_that_were_replaced(self):
        rest = "gradient_accumulation_steps: 2 partial_window: FLUSH"
        push(optimizer := build(SGD, model := ones(1), rest), model.w, 1.0)
        optimizer.param_groups = [group | {"lr": 0.5} for group in optimizer.param_groups]
        optimizer.end_epoch()
        assert model.w.item() == 0.5

    @pytest.mark.parametrize("saves", [False, True])
    def test_a_window_in_which_a_table_thaws_counts_whole(self, saves, tmp_path):
        table = nn.Embedding.from_pretrained(torch.zeros(1, 1), freeze=False, sparse=True)
        text = """gradient_accumulation_steps: 2 sparse_optimizer { sgd_optimizer { lr: 1 }
            table_optimizers { regex_pattern: ".*" frozen_epochs: 1 } }"""
        optimizer = tzopt.build(tzopt.loads(text), model := nn.ModuleDict({"table": table}))
        for gradient in (2, 4):
            optimizer.zero_grad()
            (table(torch.tensor([0])).sum() * gradient).backward()
            optimizer.step()
            if saves:
                tzopt.save_checkpoint(tmp_path, model, optimizer)
            optimizer.end_epoch()
        assert table.weight.item() == -3

    def test_an_update_that_the_schedules_were_not_fitted_to_is_reported(self):
        model = ones(1)
        optimizer = build(f"{SGD} linear_decay_learning_rate {{}}", model, self.FLUSH, num_steps=10)
        push(optimizer, model.w, 1.0, 5)
        with pytest.warns(tzopt.ConfigWarning, match="set `num_epochs`"):
            optimizer.end_epoch()


@contextlib.contextmanager
def no_sync(model):
    if isinstance(model, nn.parallel.DistributedDataParallel):
        with model.no_sync():
            yield
        return
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def unsynced(host, synced, window):
    """Three micro-batches for each update. Returns the weights and the number of reductions."""
    rest, rank = f"gradient_accumulation_steps: {window}", rank_and_size()[0]
    if host == "late ddp":
        optimizer = build(ADAM, model := make_model(), rest)
        model = wrap(model, "ddp")
    else:
        optimizer = build(ADAM, model := wrap(make_model(), host), rest)
    if host != "fsdp":
        model.register_comm_hook(None, allreduce_hook)  # DDP's own, in Python, where it is counted
    # FSDP2 reduces once for each of its two modules.
    collective, calls_each = (REDUCE_SCATTER, 2) if host == "fsdp" else ("all_reduce", 1)
    with mock.patch.object(dist, collective, wraps=getattr(dist, collective)) as counted:
        for batch in BATCHES:
            for index, piece in enumerate(batch[rank::2].chunk(3)):
                with contextlib.nullcontext() if index in synced else no_sync(model):
                    loss = loss_of(model, piece)
                    (optimizer if host == "fsdp" else model).zero_grad()
                    loss.backward()
                optimizer.step()
            optimizer.flush()
    return weights_of(model), counted.call_count / calls_each


@pytest.mark.parametrize(
    ("synced", "window", "reductions"),
    [([2], 3, 1), ([2], 5, 1), ([], 3, 1), ([], 5, 1), ([1], 3, 2), ([0, 2], 3, 2)],
)
@pytest.mark.parametrize("host", ["ddp", "late ddp", "fsdp"])
def test_no_sync_changes_nothing_but_the_reductions(two_ranks, host, synced, window, reductions):
    first, second = two_ranks(unsynced, host, synced, window)
    assert_same(first, second, 0)
    assert_same(first[0], by_hand(adam, BATCHES), 1e-4)
    assert first[1] == reductions * len(BATCHES)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ParameterList(torch.ones(1) for _ in range(3))
        self.table = nn.Embedding.from_pretrained(torch.ones(4, 1), freeze=False, sparse=True)

    def forward(self, branch, row):
        # Both get the same tensor as their gradient, which DDP would divide in place.
        return self.branches[branch].sum() + self.table(torch.tensor([row])).sum()


def with_unused_parameters(ends_synced):
    model = nn.parallel.DistributedDataParallel(Branches(), find_unused_parameters=True)
    rest = "sparse_optimizer { sgd_optimizer { lr: 0.4 } } gradient_accumulation_steps: 2"
    optimizer = build("sgd_optimizer { lr: 0.4 weight_decay: 1 }", model, rest)
    rank = rank_and_size()[0]
    for branch, row, is_synced in [(rank, rank, False), (1, 2, ends_synced)]:
        with contextlib.nullcontext() if is_synced else model.no_sync():
            model(branch, row).backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).tolist()


@pytest.mark.parametrize("ends_synced", [True, False])
def test_no_sync_with_tables_and_parameters_that_a_pass_does_not_reach(two_ranks, ends_synced):
    expected = [1 - 0.4 * 1.25, 1 - 0.4 * 1.75, 1, 0.9, 0.9, 0.8, 1]
    assert two_ranks(with_unused_parameters, ends_synced) == [pytest.approx(expected)] * 2


def unused_after_a_flush():
    model = nn.parallel.DistributedDataParallel(Branches(), find_unused_parameters=True)
    rest = "sparse_optimizer { sgd_optimizer { lr: 0.4 } } gradient_accumulation_steps: 2"
    optimizer = build("sgd_optimizer { lr: 0.25 momentum: 0 weight_decay: 1 }", model, rest)
    for branch, is_synced in [(rank_and_size()[0], False), (2, True), (2, True)]:
        with contextlib.nullcontext() if is_synced else model.no_sync():
            model(branch, 0).backward()
        optimizer.step()
        optimizer.flush()
    return [parameter.item() for parameter in model.module.branches]


def test_a_parameter_may_go_unused_after_an_unsynchronised_flush(two_ranks):
    assert two_ranks(unused_after_a_flush) == [[0.625, 0.625, 0.5 * 0.75 - 0.25]] * 2


def with_gathered_weights(interlude):
    optimizer = build(ADAM, model := wrap(make_model(), "fsdp"), "gradient_accumulation_steps: 2")
    saved = copy.deepcopy(optimizer.state_dict())
    model.set_reshard_after_backward(False)
    for batch in BATCHES:
        with no_sync(model):
            if interlude == "rollback" and not optimizer.updates:
                loss_of(model, BATCHES[-1]).backward()
                optimizer.step()
                optimizer.load_state_dict(saved)
            loss_of(model, batch[rank_and_size()[0] :: 2]).backward()
        optimizer.step()
        optimizer.flush()
    return weights_of(model)


@pytest.mark.parametrize("interlude", [None, "rollback"])
def test_fsdp_keeps_no_old_weights_or_gradients_past_a_flush_or_a_load(two_ranks, interlude):
    assert_same(two_ranks(with_gathered_weights, interlude), [by_hand(adam, BATCHES)] * 2, 1e-4)


def with_an_outside_scaler():
    optimizer = build(ADAM, model := wrap(make_model(), "ddp"), "gradient_accumulation_steps: 2")
    scaler = torch.amp.GradScaler("cpu")
    with model.no_sync():
        scaler.scale(loss_of(model, BATCHES[0])).backward()
    with pytest.raises(RuntimeError, match="no_sync") as caught:
        scaler.step(optimizer)
    return "grad_scaler" in str(caught.value)


def test_no_sync_refuses_an_outside_scaler_and_names_ours(two_ranks):
    assert two_ranks(with_an_outside_scaler) == [True, True]
