"""The Plan: every trainable parameter's one owner, and all that follows from it."""

from __future__ import annotations

from dataclasses import dataclass, field

from tzopt.diagnostics import Diagnostic
from tzopt.plan.assignment import Assignment, Group, Instance
from tzopt.plan.render import render_plan
from tzopt.plan.summary import Summary, summarize_owner, totals
from tzopt.resolve.recipe import Recipe
from tzopt.resolve.rule import Rule


@dataclass(frozen=True, repr=False)
class Plan:
    """What `build` made of a config and a model: all that the run needs. Print it."""

    rules: tuple[Rule, ...]
    assignments: tuple[Assignment, ...] = ()
    notes: tuple[str, ...] = ()
    """What else happens in a step, and where training depends on the placement."""
    recipe: Recipe = field(default_factory=Recipe)
    groups: tuple[Group, ...] = ()
    instances: tuple[Instance, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = field(default=(), compare=False)
    averaged_buffer_bytes: int = 0

    @property
    def updates(self) -> int | None:
        """The length of the run, where it is known."""
        return self.recipe.updates

    @property
    def state_bytes(self) -> int:
        """Those of the optimizers, with master weights. `bytes_by_kind` has the rest too."""
        return sum(assignment.state_bytes or 0 for assignment in self.assignments)

    @property
    def bytes_by_kind(self) -> dict[str, int]:
        """All state: `moments`, and any `master_weights`, `averages` and `accumulation`."""
        masters = sum(assignment.master_bytes for assignment in self.assignments)
        total = {"moments": self.state_bytes - masters, "master_weights": masters}
        total["averages"] = self.averaged_buffer_bytes
        for assignment in self.assignments:
            for kind, size in assignment.other_bytes:
                total[kind] = total.get(kind, 0) + size
        return {kind: size for kind, size in total.items() if size or kind == "moments"}

    def by_rule(self) -> dict[str, list[Assignment]]:
        """What each rule owns, by the rule's name."""
        owned: dict[str, list[Assignment]] = {rule.name: [] for rule in self.rules}
        for assignment in self.assignments:
            owned[assignment.rule.name].append(assignment)
        return owned

    def summary(self, has_model: bool = True) -> Summary:
        """As plain data: what `explain --format json` prints, and the text is made from."""
        owned, recipe = self.by_rule(), self.recipe
        rules = [summarize_owner(rule, owned[rule.name], recipe, has_model) for rule in self.rules]
        summary: Summary = {"schedule_unit": str(recipe.unit)}
        summary |= {
            name: getattr(recipe, name) for name in ("tokens", "steps", "updates", "epochs")
        }
        if has_model:
            summary |= totals(self.assignments) | {"bytes_by_kind": self.bytes_by_kind}
        return summary | {"rules": rules, "notes": list(self.notes)}

    def __repr__(self) -> str:
        return f"<Plan: {len(self.rules)} rules for {len(self.assignments):,} tensors>"

    def __str__(self) -> str:
        return render_plan(self.summary(), "Plan")
