"""From a checked config and the facts of a model to the Plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tzopt.config.diagnostics import ConfigError, listing, quote
from tzopt.plan import catalog, updates
from tzopt.plan.facts import ParameterFacts, TableFacts
from tzopt.plan.matching import Names, match
from tzopt.plan.plan import Assignment, Plan
from tzopt.plan.rules import Rule, rules_of
from tzopt.protos.train_pb2 import TrainConfig

MeasureState = Callable[[Rule, ParameterFacts], int | None]
_Owners = list[tuple[Rule | None, str]]


@dataclass(frozen=True)
class GivenGroup:
    """One of a model's own parameter groups."""

    names: tuple[str, ...]
    options: Mapping[str, Any]


@dataclass
class Model:
    parameters: Sequence[ParameterFacts] = ()
    """The dense parameters that require a gradient."""
    tables: Sequence[TableFacts] = ()
    untrainable: Sequence[str] = ()
    groups: Sequence[GivenGroup] | None = None
    measure_custom_state: MeasureState = field(default=lambda rule, parameter: None)


def run_length(config: TrainConfig) -> tuple[int | None, int | None]:
    """The run's updates and epochs, where known."""
    window = max(1, config.gradient_accumulation_steps)
    return config.num_steps // window if config.num_steps else None, config.num_epochs or None


def plan_without_model(config: TrainConfig) -> Plan:
    length = run_length(config)
    rules = rules_of(config.sparse_optimizer, "sparse", *length)
    rules += rules_of(config.dense_optimizer, "dense", *length)
    notes = _step_notes(config)
    if any(rule.needs_epochs for rule in rules):
        notes.append("`by_epoch` schedules move only when the loop calls end_epoch()")
    return Plan(tuple(rules), (), *length, tuple(notes))


def make_plan(config: TrainConfig, model: Model, warnings: list[str]) -> Plan:
    """Raises `ConfigError` where config and model do not fit, and adds to `warnings`."""
    outline = plan_without_model(config)
    sparse = [rule for rule in outline.rules if rule.side == "sparse"]
    dense = [rule for rule in outline.rules if rule.side == "dense"]
    notes = list(outline.notes)
    tables = plan_tables(config, sparse, model.tables, warnings, notes)
    dense, parameters = _plan_dense(config, dense, model, warnings)
    warnings += _tables_left_unfrozen(dense, tables)
    if len(dense) > 1:
        ties = [parameter for parameter in parameters if len(parameter.aliases) > 1]
        notes += [
            f"{listing(a.aliases)} are one tied weight, under `{a.rule.name}`" for a in ties[:8]
        ]
    if any(table.rule is _UNTRAINABLE for table in tables):
        sparse.append(_UNTRAINABLE)
    return replace(
        outline,
        rules=(*sparse, *dense),
        assignments=(*tables, *parameters),
        notes=tuple(dict.fromkeys(notes)),
    )


_UNTRAINABLE = Rule("sparse/requires_grad=False", "sparse")


def plan_tables(
    config: TrainConfig,
    rules: list[Rule],
    tables: Sequence[TableFacts],
    warnings: list[str],
    notes: list[str],
) -> list[Assignment]:
    trainable = [table for table in tables if table.trainable]
    untrainable = [table for table in tables if not table.trainable]
    assignments = [
        Assignment(t.parameter, t.names, t.shape, _UNTRAINABLE, "it has `requires_grad=False`")
        for t in untrainable
    ]
    if rules and not trainable:
        warnings.append(
            "`sparse_optimizer` has no table to train. A table is one of a TorchRec collection, "
            "or an `nn.Embedding` or `nn.EmbeddingBag` with `sparse=True`"
        )
        return assignments
    aliases, strict = [table.names for table in trainable], config.sparse_optimizer.strict_matching
    owners = match(rules, aliases, strict, warnings, (n for t in untrainable for n in t.names))
    _refuse_orphans("sparse_optimizer", "tables", aliases, owners, warnings)
    for table, (rule, why) in zip(trainable, owners, strict=True):
        assert rule
        assignment = Assignment(table.parameter, table.names, table.shape, rule, why)
        if rule.optimizer:
            update, reason = updates.choose_update(config, rule, table)
            size = catalog.sparse_state_bytes(
                rule.optimizer, table.shape, table.itemsize, table.column_shards
            )
            assignment = replace(assignment, state_bytes=size, update=update, update_reason=reason)
            notes += updates.exceptions(rule, table, update)
        assignments.append(assignment)
    return assignments


def _plan_dense(
    config: TrainConfig, rules: list[Rule], model: Model, warnings: list[str]
) -> tuple[list[Rule], list[Assignment]]:
    block, parameters = config.dense_optimizer, model.parameters
    aliases = [parameter.names for parameter in parameters]
    if rules and not parameters:
        warnings.append("`dense_optimizer` has no parameter to train")
        return rules, []
    if model.groups is None or not rules:
        tables = (table.parameter for table in model.tables)
        owners = match(rules, aliases, block.strict_matching, warnings, model.untrainable, tables)
    else:
        rules, owners = _own_groups(config, rules[-1], model.groups, aliases)
    _refuse_orphans("dense_optimizer", "parameters", aliases, owners, warnings)

    owned = defaultdict(list)
    for parameter, (rule, _) in zip(parameters, owners, strict=True):
        assert rule
        owned[rule.name].append(parameter)
    final = {rule.name: _fused_where_legal(rule, owned[rule.name]) for rule in rules}
    exempt = _exempt_from_decay(config, parameters, warnings)
    assignments = []
    for parameter, (owner, why) in zip(parameters, owners, strict=True):
        assert owner
        rule, name = final[owner.name], parameter.names[0]
        size = _dense_state_bytes(rule, parameter, model.measure_custom_state)
        no_decay = name in exempt and not rule.frozen
        assignments.append(
            Assignment(name, parameter.names, parameter.shape, rule, why, size, no_decay)
        )
    warnings += _cancelled_decays(final, assignments)
    return list(final.values()), assignments


def _tables_left_unfrozen(dense: list[Rule], tables: list[Assignment]) -> list[str]:
    training = Names(table.name for table in tables if not table.rule.frozen)
    return [
        f"rule `{rule.name}` does not freeze {listing(found)}: tables follow `sparse_optimizer`, "
        "so freeze them in `table_optimizers`, or select only the dense parameters"
        for rule in dense
        if rule.frozen and (found := training.selected_by(rule))
    ]


def _cancelled_decays(rules: dict[str, Rule], assignments: list[Assignment]) -> list[str]:
    usual = rules["dense"].settings.get("weight_decay") if "dense" in rules else None
    decaying = {assignment.rule.name for assignment in assignments if not assignment.no_decay}
    exempt = {a.rule.name: None for a in assignments if a.rule.name not in decaying}
    return [
        f"the `weight_decay` of rule `{name}` does nothing: `no_decay` exempts all that it owns"
        for name in exempt
        if rules[name].settings.get("weight_decay") not in (None, 0, usual)
    ]


def _own_groups(
    config: TrainConfig, rule: Rule, groups: Sequence[GivenGroup], aliases: list[tuple[str, ...]]
) -> tuple[list[Rule], _Owners]:
    block = config.dense_optimizer
    if block.part_optimizers or block.HasField("no_decay"):
        raise ConfigError(
            "`params` and the config's `part_optimizers` or `no_decay` both group the parameters: "
            "keep one of them"
        )
    rules: list[Rule] = []
    owners: dict[str, tuple[Rule, str]] = {}
    for index, group in enumerate(groups):
        options = dict(group.options)
        if options.get("lr") and rule.schedule and not rule.schedule.uses_lr:
            raise ConfigError(
                f"the `lr` of group {index} of `params` would be ignored, since the schedule, "
                f"{rule.schedule}, has rates of its own: remove one of them"
            )
        own = replace(rule, name=f"dense/group{index}", lr=float(options.pop("lr", rule.lr)))
        rules.append(own._with(**options))
        owners |= dict.fromkeys(group.names, (rules[-1], f"it is in group {index} of `params`"))
    if left_out := [names[0] for names in aliases if names[0] not in owners]:
        raise ConfigError(
            f"`params` leaves out the trainable parameters {listing(left_out)}: add them, "
            "or set `requires_grad=False` on them"
        )
    return rules, [owners[names[0]] for names in aliases]


def _refuse_orphans(
    block: str, noun: str, aliases: Sequence[tuple[str, ...]], owners: _Owners, warnings: list[str]
) -> None:
    if orphans := [names[0] for names, (rule, _) in zip(aliases, owners, strict=True) if not rule]:
        raise ConfigError(
            f"nothing trains the {noun} {listing(orphans)}: select them with a rule, name an "
            f"optimizer in `{block}`, or set `requires_grad=False` on them"
            + "".join(f"\n  {warning}" for warning in warnings)  # a misspelt rule is a likely cause
        )


def _fused_where_legal(rule: Rule, parameters: list[ParameterFacts]) -> Rule:
    entry, settings = catalog.DENSE.get(rule.optimizer or ""), rule.settings
    if entry is None or not parameters or {"fused", "foreach"} & settings.keys():
        return rule
    # Fused SGD wants every momentum or none, and one with dampening cannot be made beforehand.
    if settings.get("dampening"):
        return rule
    distributed = {parameter.is_distributed for parameter in parameters}
    if True in distributed and (False in distributed or rule.optimizer not in ("adam", "adamw")):
        return rule
    legal = all(
        p.is_plain and p.device in entry.fused_on and (p.itemsize >= 4 or p.device != "cpu")
        for p in parameters
    )
    return rule._with(fused=True) if legal else rule


def _exempt_from_decay(
    config: TrainConfig, parameters: Sequence[ParameterFacts], warnings: list[str]
) -> set[str]:
    if not config.dense_optimizer.HasField("no_decay"):
        return set()
    patterns = config.dense_optimizer.no_decay.regex_pattern
    if not patterns:
        return {p.names[0] for p in parameters if len(p.shape) <= 1 or p.in_norm}
    names, exempt = Names(name for p in parameters for name in p.names), set()
    for pattern in patterns:
        exempt.update(found := names.matching(pattern))
        if not found:
            advice = names.near(pattern, is_pattern=True)
            problem = f"{quote(pattern, 200)} in `no_decay` matches no parameter: {advice}"
            if config.dense_optimizer.strict_matching:
                raise ConfigError(f"under `strict_matching`: {problem}")
            warnings.append(problem)
    return {p.names[0] for p in parameters if not exempt.isdisjoint(p.names)}


def _dense_state_bytes(rule: Rule, parameter: ParameterFacts, measure: MeasureState) -> int | None:
    if rule.optimizer is None:
        return 0
    if rule.custom_type:
        return measure(rule, parameter)
    return catalog.dense_state_bytes(
        rule.optimizer, rule.settings, parameter.shape, parameter.itemsize
    )


def _step_notes(config: TrainConfig) -> list[str]:
    notes, clipping, dense = [], config.grad_clipping, config.dense_optimizer
    if (window := config.gradient_accumulation_steps) > 1:
        notes.append(f"each update applies the mean gradient of {window} calls to step()")
    if config.HasField("grad_scaler"):
        notes.append(f"the loss is scaled, at first by {config.grad_scaler.init_scale:g}")
    if (kind := clipping.clipping_type.lower()) != "none":
        whose = "all gradients" if clipping.include_tables else "dense gradients"
        how = f"a global {clipping.norm_type:g}-norm of " if kind == "norm" else "a value of "
        notes.append(f"{whose} are clipped to {how}{clipping.max_gradient:g}")
    if dense.HasField("no_decay"):
        exempt = listing(dense.no_decay.regex_pattern) or "biases and norms"
        notes.append(f"weight decay passes over {exempt}")
    if dense.HasField("ema"):
        notes.append(f"an average of the dense weights is kept too, with decay {dense.ema.decay:g}")
    if dense.enable_state_sharding:
        notes.append("the dense state is split between the ranks")
    return notes
