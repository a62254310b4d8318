"""The quick ways through a step give what the plain ones do."""

import copy

import pytest
import torch
from torch import nn

import tzopt


def step_both(model, ours, twin, theirs, skipped=()):
    for index, (mine, other) in enumerate(zip(model.parameters(), twin.parameters(), strict=True)):
        mine.grad = None if index in skipped else torch.randn_like(mine)
        other.grad = copy.deepcopy(mine.grad)
    ours.step()
    theirs.step()


@pytest.mark.parametrize(
    ("name", "cls"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)]
)
@pytest.mark.parametrize("last_dtype", [torch.float32, torch.float64])
def test_many_rules_equal_torchs_fused_groups_bit_for_bit(name, cls, last_dtype):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3).to(last_dtype))
    twin = copy.deepcopy(model)
    rules = (
        'part_optimizers { module: "1" lr: 0.2 } part_optimizers { module: "2" weight_decay: 0.5 }'
    )
    text = f"dense_optimizer {{ {name}_optimizer {{ lr: 0.1 weight_decay: 0.25 }} {rules} }}"
    ours = tzopt.build(tzopt.loads(text), model)
    options = [{}, {"lr": 0.2}, {"weight_decay": 0.5}]
    groups = [own | {"params": m.parameters()} for own, m in zip(options, twin, strict=True)]
    theirs = cls(groups, lr=0.1, weight_decay=0.25, fused=True)
    assert len(ours.plan.instances) == 1
    for written in {}, {"eps": 0.1}, {"maximize": True}, {"betas": (0.5, 0.6)}, {"fused": False}:
        for optimizer in ours, theirs:
            optimizer.param_groups[1].update(written)
        step_both(model, ours, twin, theirs)
        step_both(model, ours, twin, theirs, skipped=(0, 4, 5))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_tables_that_are_sorted_together_keep_their_own_rows():
    shapes = [(5, 4), (1, 4), (9, 2), (7, 4), (3, 4), (6, 2)]
    model = nn.ModuleList(nn.Embedding(*shape, sparse=True) for shape in shapes)
    twin = copy.deepcopy(model)
    text = "sparse_optimizer { adagrad_optimizer { lr: 0.5 } } gradient_accumulation_steps: 2"
    ours = tzopt.build(tzopt.loads(text), model)
    theirs = torch.optim.Adagrad(twin.parameters(), lr=0.5, eps=1e-8)
    for _ in range(10):
        for _ in range(2):
            for table, other in zip(model, twin, strict=True):
                other.sparse = False
                ids = torch.randint(table.num_embeddings, (int(torch.randint(6, ())),))
                gradient = torch.randn(len(ids), table.embedding_dim)
                table(ids).backward(gradient)
                other(ids).backward(gradient / 2)
            ours.step()
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
