"""The parameters that `no_decay` exempts."""

from __future__ import annotations

import re

from tzopt.diagnostics import Report, quote
from tzopt.diagnostics.report import blaming
from tzopt.plan.facts import ModelFacts
from tzopt.resolve.name_index import NameIndex, Traits
from tzopt.resolve.recipe import Recipe

_NORM_CLASS = re.compile(r"(Norm(alization|Gated)?([123][dD])?|GRN)$")
_LAYERS_WITH_A_MATRIX = {"Linear", "_ConvNd", "Embedding"}


def exempt_from_decay(recipe: Recipe, model: ModelFacts, report: Report) -> set[str]:
    if recipe.no_decay is None:
        return set()
    parameters, traits = model.parameters, model.traits
    names = NameIndex((name for p in parameters for name in p.names), traits=traits)
    firsts = [parameter.names[0] for parameter in parameters]
    exempt: set[str] = set()
    if recipe.no_decay_like_trainer:
        exempt = {name for name in firsts if _is_exempt_under_trainer(name, traits[name])}
    elif not recipe.no_decay:
        exempt = {name for name in firsts if _is_bias_or_norm(traits[name])}
    patterns = {"regex_pattern": recipe.no_decay, "also": recipe.no_decay_also}
    with report.as_severity("error" if "dense" in recipe.strict_sides else None):
        for field, given in patterns.items():
            for index, pattern in enumerate(given):
                span = recipe.at("dense_optimizer", "no_decay", field, index=index)
                with blaming(span):
                    exempt.update(found := names.matching(pattern))
                if not found:
                    message = f"{quote(pattern, 200)} in `no_decay` matches no parameter"
                    report.add("no-match", span, message, names.near(pattern, is_pattern=True))
    return {p.names[0] for p in parameters if not exempt.isdisjoint(p.names)}


def _is_bias_or_norm(traits: Traits) -> bool:
    """Those of stacked experts, or of each attention head, have more than one dimension."""
    if traits.ndim <= 1 or traits.in_norm:
        return True
    # A list's items have its name.
    module, _, attribute = re.sub(r"(\.\d+)+$", "", traits.as_written).rpartition(".")
    words = set(re.findall(r"[a-z]+", attribute.lower()))
    if words & {"bias", "biases"} and not words & {"weight", "weights"}:
        return True
    classes = traits.module_types
    is_norm = module.endswith("norm") or any(map(_NORM_CLASS.search, classes))
    return is_norm and _LAYERS_WITH_A_MATRIX.isdisjoint(classes)


def _is_exempt_under_trainer(name: str, traits: Traits) -> bool:
    if traits.in_norm and "LayerNorm" in traits.module_types:
        return True
    return bool(re.search(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", name.lower()))
