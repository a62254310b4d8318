"""The dense parameters' part of the Plan: each one's owner, its exemption and its bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tzopt.catalog.choices import HalfPrecision
from tzopt.catalog.matrices import TensorKind
from tzopt.diagnostics import Report
from tzopt.plan.assignment import Assignment
from tzopt.plan.facts import ModelFacts, ParameterFacts
from tzopt.plan.layers import layer_factors
from tzopt.plan.matching import Owner, match, match_groups
from tzopt.plan.no_decay import exempt_from_decay
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Origin, Rule, with_settings


def plan_dense(
    recipe: Recipe, model: ModelFacts, report: Report
) -> tuple[list[Rule], list[Assignment]]:
    """The rules as they will train, and what each parameter gets."""
    rules, parameters = recipe.rules_of("dense"), model.parameters
    if rules and not parameters:
        message, help = "`dense_optimizer` has no parameter to train", "remove it"
        report.add("no-match", recipe.at("dense_optimizer"), message, help)
        return rules, []
    rules, owners = _find_owners(recipe, model, report)
    owned = defaultdict(list)
    for parameter, owner in zip(parameters, owners, strict=True):
        owned[owner.rule.name].append(parameter.as_optimized(recipe.updates_in_fp32))
    final = {rule.name: _with_kernel(rule, owned[rule.name]) for rule in rules}
    exempt = exempt_from_decay(recipe, model, report)
    factors = layer_factors(recipe, model.stages, report)

    def assign(parameter: ParameterFacts, owner: Owner) -> Assignment:
        rule, name = final[owner.rule.name], parameter.names[0]
        identity = (name, parameter.names, parameter.shape, rule, owner.why)
        if rule.frozen:
            return Assignment(*identity)
        kind = _kind_of(rule, parameter, model)
        size, master = _state_bytes(recipe, rule, parameter, kind, model), 0
        may_have_master = parameter.is_half and not parameter.is_quantized
        if may_have_master and recipe.half_precision is HalfPrecision.MASTER_WEIGHTS:
            master = fp32_bytes(parameter)
        return Assignment(
            *identity,
            state_bytes=None if size is None else size + master,
            no_decay=name in exempt,
            other_bytes=tuple(_other_bytes(recipe, parameter)),
            master_bytes=master,
            lr_factor=factors.get(name, 1.0),
            kind=kind,
        )

    return list(final.values()), list(map(assign, parameters, owners))


def _find_owners(
    recipe: Recipe, model: ModelFacts, report: Report
) -> tuple[list[Rule], list[Owner]]:
    """A group from `add_param_group` takes its parameters away from the config's rules."""
    rules, parameters = recipe.rules_of("dense"), model.parameters
    if any(rule.origin is Origin.CALLER for rule in rules):
        groups = [rule for rule in rules if rule.is_callers]
        return groups, match_groups(groups, [p.names[0] for p in parameters], report)
    added = {
        name: Owner(rule, "it is in a group from `add_param_group`")
        for rule in rules
        for name in rule.selector.parameters
    }
    aliases = [p.names for p in parameters if p.names[0] not in added]
    others, tables = [*model.untrainable, *added], (table.parameter for table in model.tables)
    matched = iter(match(recipe, "dense", aliases, report, others, tables, traits=model.traits))
    return rules, [added.get(p.names[0]) or next(matched) for p in parameters]


def base_of(rule: Rule, recipe: Recipe) -> Rule:
    """The rule whose settings its class is constructed with: the block, if they share an instance.

    A plugin may keep state across its groups, so a rule that inherits one stays with the block.
    Only where their rates differ, which some classes refuse, does that need `share_instance`.
    """
    block = recipe.block("dense")
    if block is None or not rule.inherits_optimizer:
        return rule
    if rule.spec is not block.spec or block.settings.keys() - rule.settings.keys():
        # A group that chose another class, or turned off one of the spec's `extras`. Its other
        # keys, such as a `name`, are no arguments of the class.
        fields = rule.written.optimizer.defaults
        return replace(rule, values=tuple(pair for pair in rule.values if pair[0] in fields))
    has_blocks_rates = (rule.lr, rule.lr_scale, rule.schedule) == (block.lr, 1, block.schedule)
    has_blocks_rates &= dict(rule.varying).get("lr_scale") == dict(block.varying).get("lr_scale")
    may_share = has_blocks_rates or rule.written.optimizer["share_instance"]
    return block if rule.is_callers or (rule.spec.is_plugin and may_share) else rule


def fp32_bytes(tensor: ParameterFacts) -> int:
    return math.prod(tensor.shape) * max(tensor.itemsize, 4)


def _state_bytes(
    recipe: Recipe,
    rule: Rule,
    parameter: ParameterFacts,
    kind: TensorKind | None,
    model: ModelFacts,
) -> int | None:
    spec = rule.dense_spec
    seen = parameter.as_optimized(
        spec.state_dtype(parameter.dtype, recipe.half_precision) != parameter.dtype
    )
    if spec.is_plugin:
        measure = model.measure_plugin_state
        return measure(base_of(rule, recipe), rule, seen) if measure else None
    settings = rule.settings | (kind or TensorKind())._asdict()
    return spec.state_bytes(settings, seen.shape, seen.itemsize)


def _other_bytes(recipe: Recipe, parameter: ParameterFacts) -> Iterator[tuple[str, int]]:
    if recipe.averaging:
        yield "averages", fp32_bytes(parameter)
    if recipe.accumulates:
        yield "accumulation", fp32_bytes(parameter)


def _with_kernel(rule: Rule, parameters: list[ParameterFacts]) -> Rule:
    if parameters and leaves_kernel_to_us(rule) and may_fuse(rule, parameters):
        return with_settings(rule, fused=True)
    return rule


def leaves_kernel_to_us(rule: Rule) -> bool:
    is_free = rule.written.optimizer.lacks("fused", "foreach")
    return not rule.frozen and bool(rule.spec.fused_on) and is_free


def may_fuse(rule: Rule, parameters: Sequence[ParameterFacts]) -> bool:
    """Whether torch's fused kernel would give these the result of its plain one."""
    spec, distributed = rule.dense_spec, {parameter.is_distributed for parameter in parameters}
    if True in distributed and (False in distributed or not spec.fuses_dtensors):
        return False
    if any(spec.class_path in parameter.lacks_kernels for parameter in parameters):
        return False
    return spec.may_fuse(rule.settings) and all(
        p.is_plain and p.device in spec.fused_on and (p.itemsize >= 4 or p.device != "cpu")
        for p in parameters
    )


def _kind_of(rule: Rule, parameter: ParameterFacts, model: ModelFacts) -> TensorKind | None:
    if not rule.dense_spec.takes_only_matrices or len(parameter.shape) <= 2:
        return None
    traits = model.traits[parameter.names[0]]
    if "_ConvTransposeNd" in traits.module_types:
        # The scale of a weight norm may have one value for all the input channels.
        groups = math.gcd(traits.convolution_groups, parameter.shape[0])
        return TensorKind("transposed convolution", groups)
    return TensorKind("convolution" if "_ConvNd" in traits.module_types else "stack")
