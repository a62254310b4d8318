"""The schema, the catalog and the formulas say the same."""

import inspect
import pickle

import pytest
import torch

import tzopt
from tzopt.algorithms import rows
from tzopt.catalog import registry
from tzopt.catalog.curves import SCHEDULES
from tzopt.catalog.dense import DENSE
from tzopt.catalog.sparse import SPARSE
from tzopt.protos.optimizer_pb2 import (
    DenseOptimizer,
    PartOptimizer,
    SparseOptimizer,
    TableOptimizer,
)
from tzopt.protos.schedule_pb2 import Phase
from tzopt.resolve import reference
from tzopt.syntax import schema


def members(message, oneof):
    fields = message.DESCRIPTOR.oneofs_by_name[oneof].fields
    return [(f.name, f.number, f.message_type, reference.comment(f.full_name)) for f in fields]


@pytest.mark.parametrize(
    ("oneof", "specs", "copies"),
    [
        ("optimizer", DENSE.keys(), [DenseOptimizer, PartOptimizer]),
        ("optimizer", SPARSE.keys(), [SparseOptimizer, TableOptimizer]),
        (
            "learning_rate",
            SCHEDULES.keys() - {"relative_step"},  # Adafactor's own, which has no message
            [Phase, DenseOptimizer, PartOptimizer, SparseOptimizer, TableOptimizer],
        ),
    ],
)
def test_the_copies_of_a_oneof_are_equal_and_each_member_has_a_spec(oneof, specs, copies):
    first, *others = (members(message, oneof) for message in copies)
    assert all(other == first for other in others)
    assert {name.removesuffix(f"_{oneof}") for name, *_ in first} == set(specs)


@pytest.mark.parametrize("kind", sorted(SCHEDULES.keys() - {"relative_step", "custom", "plateau"}))
def test_each_schedule_has_a_scheduler_named_after_its_message(kind):
    message = Phase.DESCRIPTOR.fields_by_name[f"{kind}_learning_rate"].message_type
    config = tzopt.loads(
        f"""dense_optimizer {{ sgd_optimizer {{ lr: 0.1 }}
            {kind}_learning_rate {{ {SCHEDULES[kind].example} }} }}"""
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = tzopt.create_scheduler(optimizer, config.dense_optimizer, 1000)
    assert type(scheduler) is getattr(tzopt.lr_scheduler, message.name)
    assert type(pickle.loads(pickle.dumps(scheduler))) is type(scheduler)


@pytest.mark.parametrize("name", SPARSE)
def test_a_row_formula_names_every_option_and_swallows_none(name):
    message = SparseOptimizer.DESCRIPTOR.fields_by_name[f"{name}_optimizer"].message_type
    options = {*SPARSE[name].options(schema.defaults(message))}
    parameters = inspect.signature(getattr(rows, name)).parameters.values()
    keywords = {p.name for p in parameters if p.kind is not p.POSITIONAL_OR_KEYWORD}
    assert keywords == options | ({"step"} if SPARSE[name].counts_steps else set())


@pytest.mark.parametrize("kind", [kind for kind, spec in DENSE.items() if spec.formula])
def test_a_dense_class_takes_the_schemas_options_and_swallows_none(kind):
    config = tzopt.loads(f"dense_optimizer {{ {kind}_optimizer {{ lr: 0.001 }} }}")
    cls, arguments = tzopt.create_dense_optimizer(config.dense_optimizer)
    assert cls([torch.zeros(2, 2)], **arguments).defaults.items() >= arguments.items()
    with pytest.raises(TypeError, match="has no argument 'decay'"):
        cls([torch.zeros(2, 2)], **arguments, decay=0.1)
    with pytest.raises(TypeError, match="needs the argument"):
        cls([torch.zeros(2, 2)], lr=0.001)


def test_check_knows_every_optimizer_of_torch():
    classes = {n for n, c in vars(torch.optim).items() if inspect.isclass(c) and n != "Optimizer"}
    assert classes == set(registry.TORCH_OPTIMIZERS)
