"""The step's shape, and that it reaches nothing beyond the model that it is given."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from dense import build, ones, push
from torch import nn

import tzopt
from tzopt.step import runner
from tzopt.step.stage import Stage

SGD = "sgd_optimizer { lr: 1 momentum: 0 }"
PACKAGE = Path(tzopt.__file__).parent


def files_of_a_step(optimizer, weight):
    push(optimizer, weight, 1.0, 2)
    seen = set()
    sys.setprofile(lambda frame, *_: seen.add(Path(frame.f_code.co_filename)))
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    return {file.stem for file in seen if PACKAGE in file.parents}


def test_a_step_visits_only_what_its_config_needs():
    text, model = "adamw_optimizer { lr: 0.1 }", ones(2)
    plain = files_of_a_step(build(text, model, "on_nonfinite: APPLY"), model.w)
    assert len(plain) <= 8, plain
    # The guard is one more stage, and the norm that it takes of tensors on any layout.
    guard = {"measure_norm", "norms", "batches", "tensors"}
    assert files_of_a_step(build(text, model), model.w) - plain <= guard


def test_a_new_stage_needs_only_its_place_in_the_order(monkeypatch):
    class CountUpdates(Stage):
        count = 0

        def apply(self, update):
            self.count += 1

        def metrics(self):
            return {"count": self.count}

        def save(self, snapshot):
            snapshot.values["count"] = self.count

        def load(self, snapshot):
            self.count = snapshot.values.get("count", 0)

    monkeypatch.setattr(runner, "ORDER", (*runner.ORDER, CountUpdates))
    push(first := build(SGD, model := ones(1)), model.w, 1.0, 3)
    (second := build(SGD, model)).load_state_dict(first.state_dict())
    assert second.metrics()["count"] == 3


def wrapped_after_the_build_with_a_frozen_collector():
    rank, inner = torch.distributed.get_rank(), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(inner.weight)
    optimizer = build(SGD, inner, "gradient_accumulation_steps: 2")
    model = nn.parallel.DistributedDataParallel(inner)
    gc.freeze()
    with model.no_sync():
        model(torch.tensor([1.0 + 2 * rank])).backward()
    optimizer.step()
    model(torch.tensor([4.0])).backward()
    optimizer.step()
    gc.unfreeze()
    return inner.weight.item(), len(inner._forward_pre_hooks)


def test_ddp_is_found_by_hooks_that_go_again(two_ranks):
    assert two_ranks(wrapped_after_the_build_with_a_frozen_collector) == [(-3, 0)] * 2


def test_the_norm_of_a_sparse_tensor_leaves_it_as_it_was():
    tzopt.build(
        tzopt.loads("sparse_optimizer { sgd_optimizer { lr: 1 } }"), nn.Embedding(4, 2, sparse=True)
    )
    unrelated = torch.sparse_coo_tensor([[0, 0]], [3.0, 4.0], (2,), check_invariants=True)
    assert torch.linalg.vector_norm(unrelated) == 7
    assert unrelated._values().tolist() == [3, 4]


def test_a_warning_in_training_has_a_code_that_the_config_can_allow():
    text, model = f"{SGD} linear_decay_learning_rate {{}}", ones(1)
    with pytest.warns(tzopt.ConfigWarning, match=r"\[run-length\]"):
        push(build(text, model, "num_steps: 2"), model.w, 1.0, 3)
    push(build(text, model, 'num_steps: 2 allow: "run-length"'), model.w, 1.0, 3)
