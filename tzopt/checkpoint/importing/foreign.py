"""What another optimizer has kept, by the names of our model's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tzopt.checkpoint.format import is_ours
from tzopt.inventory import Inventory
from tzopt.model.param_groups import ParamGroup, options_of
from tzopt.model.wrappers import is_a, plain_name
from tzopt.plugins.state import plain_attributes
from tzopt.snapshot import CheckpointError, Entry

ForeignOptimizer = Optimizer | Mapping[str, Any]
Names = Sequence[str] | Mapping[Any, str] | None


@dataclass
class ForeignState:
    """For one parameter."""

    state: Entry
    """Empty if it has never had a gradient."""
    options: ParamGroup = field(default_factory=dict)
    """Those of its group, where they were saved."""
    class_name: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """These two only a live optimizer can tell."""


def states_by_name(
    sources: ForeignOptimizer | Sequence[ForeignOptimizer], inventory: Inventory, names: Names
) -> dict[str, ForeignState]:
    found: dict[str, ForeignState] = {}
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, Optimizer):
            states = _of_live(source, inventory, names)
        elif isinstance(source, Mapping) and ("state" in source or "param_groups" in source):
            states = _of_dict(source, inventory, names)
        else:
            raise CheckpointError(
                f"expected a torch optimizer, its `state_dict()` or a list of those, not this "
                f"{type(source).__name__}. For a folder, use `tzopt.import_checkpoint`"
            )
        if twice := sorted(states.keys() & found.keys()):
            raise CheckpointError(f"two of the optimizers have `{twice[0]}`: give only one of them")
        found |= states
    return found


def _of_live(source: Optimizer, inventory: Inventory, names: Names) -> dict[str, ForeignState]:
    if hasattr(source, "plan") or is_a(source, "ZeroRedundancyOptimizer"):
        return _of_dict(source.state_dict(), inventory, names)
    ours: dict[Tensor, str] = {p: aliases[0] for p, aliases in inventory.names.items()}
    groups, state = source.param_groups, source.state
    is_keyed = is_a(source, "KeyedOptimizer")
    if all(parameter in ours for group in groups for parameter in group["params"]) and not is_keyed:
        about = type(source).__name__, plain_attributes(source)
        return _loose(state) | {
            ours[parameter]: ForeignState(
                _used(state.get(parameter, {})), options_of(group), *about
            )
            for group in groups
            for parameter in group["params"]
        }
    if is_keyed:  # its state dict has neither its groups nor what has never had a gradient
        keys = {parameter: key for key, parameter in source.params.items()}  # type: ignore[attr-defined]
        groups = [group | {"params": [keys[p] for p in group["params"]]} for group in groups]
        return _of_dict({**source.state_dict(), "param_groups": groups}, inventory, names)
    if names is None and "param_names" not in groups[0]:
        raise CheckpointError(
            "this optimizer trains other tensors than the model's. If they are those of a copy, "
            "give its `state_dict()`, which is matched by `names` or by the model's order"
        )
    return _of_dict(source.state_dict(), inventory, names)


def _of_dict(
    source: Mapping[str, Any], inventory: Inventory, names: Names
) -> dict[str, ForeignState]:
    groups = source.get("param_groups", ())
    if is_ours(source):
        raise CheckpointError(
            "this state is tzopt's own: use `load_state_dict` or `tzopt.load_checkpoint`"
        )
    # A folder has made strings of the numbers in `state`, but not of those in the groups.
    every = source.get("state", {})
    state = {str(key): entry for key, entry in every.items() if isinstance(entry, Mapping)}
    options = {str(key): options_of(group) for group in groups for key in group["params"]}
    keys = list({**options, **state})
    given = _names_of(keys, groups, inventory, names)
    exact = {name: aliases[0] for aliases in inventory.names.values() for name in aliases}
    plain = {plain_name(name): first for name, first in exact.items()}
    found = {
        exact.get(name) or plain.get(plain_name(name), name): ForeignState(
            _used(state.get(key, {})), options.get(key, {})
        )
        for key, name in zip(keys, given, strict=True)
    }
    if len(found) < len(keys):
        raise CheckpointError("two of the state's parameters have one name: check `names`")
    return found | _loose(every)


def _names_of(
    keys: list[str], groups: Sequence[ParamGroup], inventory: Inventory, names: Names
) -> Sequence[str]:
    if not keys:  # a rank without a shard
        return []
    saved = [] if all(key.isdigit() for key in keys) else keys
    if groups and all("param_names" in group for group in groups):
        saved = [name for group in groups for name in group["param_names"]]
    if isinstance(names, Mapping):
        renamed = {str(old): new for old, new in names.items()}
        return [renamed.get(name, name) for name in saved or keys]
    if saved and names is not None and list(names) != saved:
        raise CheckpointError("the state has names of its own: to rename some, give a dict")
    orders = [saved or names or []]
    if not saved and names is None and len(groups) == 1:  # the model's order
        every = {parameter: aliases[0] for parameter, aliases in inventory.names.items()}
        orders = [list(every.values()), [name for p, name in every.items() if p.requires_grad]]
    for order in orders:
        if len(order) == len(keys):
            return order
    raise CheckpointError(
        f"the state does not say which parameters its {len(keys)} are. Give `names`: that many "
        "names, as `model.named_parameters()` has them, in the order of the optimizer's groups"
    )


def _loose(state: Mapping[Any, Any]) -> dict[str, ForeignState]:
    """What some keep for no parameter. We have no place for it, and so it is reported."""
    return {
        str(k): ForeignState({k: value})
        for k, value in state.items()
        if not isinstance(value, Mapping)
    }


def _used(entry: Mapping[str, Any]) -> Entry:
    """bitsandbytes' `state_dict()` hides its tensors from FSDP, a level down."""
    hidden = "__bnb_optimizer_quant_state__"
    items = {**entry, **entry.get(hidden, {})}.items()
    return {key: value for key, value in items if value is not None and key != hidden}
