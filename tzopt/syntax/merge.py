"""One tree laid over that of its base. Each entry keeps its place, in whichever file that is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tzopt.syntax import schema
from tzopt.syntax.tree import Braces, Scalar, TreeEntry

_RULE = ("regex_pattern", "module", "table", "module_type", "min_ndim", "max_ndim")
# The lists that are merged item by item, with the fields that tell their items apart.
_IDENTITIES = {"part_optimizers": _RULE, "table_optimizers": _RULE, "vary": ("setting",)}
_EXCLUDES = {
    "warmup_size": ("warmup_ratio",),
    "warmup_ratio": ("warmup_size",),
    "factors": ("learning_rates",),
    "learning_rates": ("factors",),
    "start": ("start_factor",),
    "start_factor": ("start",),
    "lr": ("relative_step", "warmup_init"),
}
_EXCLUDES_IF_ON = {"nesterov": ("dampening",), "dampening": ("nesterov",), "relative_step": ("lr",)}


def merged(base: Braces, own: Braces, descriptor: schema.Descriptor) -> Braces:
    """Unknown names and duplicates stay in the result, for binding to report."""
    inherited, written = _by_name(base, descriptor), _by_name(own, descriptor)
    for name, entries in written.items():
        if field := schema.field_named(descriptor, name):
            written[name] = _merged_field(inherited.pop(name, []), entries, field)
            for excluded in _excluded_by(field, entries[0]):
                if schema.field_named(descriptor, excluded):
                    inherited.pop(excluded, None)
    groups = [*inherited.values(), *written.values()]
    return Braces([entry for entries in groups for entry in entries], own.span)


def _by_name(braces: Braces, descriptor: schema.Descriptor) -> dict[str, list[TreeEntry]]:
    found = defaultdict(list)
    for entry in braces.entries:
        found[(entry.field_in(descriptor) or entry).name].append(entry)
    return found


def _excluded_by(field: schema.Field, entry: TreeEntry) -> tuple[str, ...]:
    if field.name in _EXCLUDES_IF_ON and any(map(_is_on, entry.values)):
        return _EXCLUDES_IF_ON[field.name]
    return _EXCLUDES.get(field.name) or tuple(rival.name for rival in schema.rivals(field))


def _is_on(value: Scalar | Braces) -> bool:
    return isinstance(value, Scalar) and value.text.lower().strip("0.") not in ("", "f", "false")


def _merged_field(
    theirs: list[TreeEntry], ours: list[TreeEntry], field: schema.Field
) -> list[TreeEntry]:
    if field.name in _IDENTITIES and all(entry.values for entry in ours):  # `[]` drops the base's
        replaced = {_identity(item, field) for entry in ours for item in entry.values}
        # Ours come first, since the first rule that matches wins.
        return ours + [
            TreeEntry(field.name, entry.span, [item])
            for entry in theirs
            for item in entry.values
            if _identity(item, field) not in replaced
        ]
    if theirs and field.message_type and not schema.is_repeated(field):
        base, own = theirs[0].single, ours[0].single
        if isinstance(base, Braces) and isinstance(own, Braces):
            both = ours[0]._replace(values=[merged(base, own, field.message_type)])
            return [both, *theirs[1:], *ours[1:]]
    return ours


def _identity(item: Scalar | Braces, field: schema.Field) -> Hashable:
    if isinstance(item, Scalar):
        return item
    entries = _by_name(item, field.message_type)
    return frozenset(
        (name, value.text)
        for name in _IDENTITIES[field.name]
        for entry in entries.get(name, ())
        for value in entry.values
        if isinstance(value, Scalar)
    )
