"""`optimizer.state` and `optimizer.param_groups`, which programs write to as they do to torch's."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from tzopt.model.param_groups import ParamGroup, options_of
from tzopt.step.dense_update import DenseUpdate
from tzopt.step.run import Run
from tzopt.step.runner import StepRunner


class _Entry(ChainMap[str, Any]):
    """The optimizer's own state, and after it such as the average, which must stay apart."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self.maps[0] or key not in self:
            self.maps[0][key] = value
        else:
            self[key].copy_(value)


class StateView(MutableMapping[Tensor, Any]):
    """It lists every parameter, or torch's helpers would step an empty one."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self.lent: dict[Tensor, MutableMapping[str, Any]] = {}
        """The entries that were read since the last step, and may have been cleared."""

    def __getitem__(self, parameter: Tensor) -> Any:
        own, *others = self._runner.state_of(parameter) or [{}]
        if own:
            self.lent[parameter] = own
        return _Entry(own, *others) if others else own

    def __setitem__(self, parameter: Tensor, entry: Mapping[str, Any]) -> None:
        """An empty one starts afresh. Averages and fp32 copies stay as they are."""
        own, *others = self._runner.state_of(parameter) or [{}]
        dense = self._runner.run.stage(DenseUpdate)
        if dense and parameter in dense.instance_of:
            given = {k: v for k, v in entry.items() if k in own or not any(k in o for o in others)}
            dense.replace_state(parameter, given)
        elif own:
            raise RuntimeError("a table's state cannot be replaced: write into its tensors")

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter] = {}

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._runner.run.names

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for group in self._runner.run.groups for parameter in group.parameters)

    def __len__(self) -> int:
        return len(self._runner.run.names)

    def clear(self) -> None:
        self.take_over({})

    def take_over(self, assigned: Mapping[Tensor, Any]) -> None:
        """Before a step, from whatever `optimizer.state` is now."""
        for parameter in () if assigned is self else self:
            self[parameter] = assigned.get(parameter, {})
        while self.lent:
            parameter, entry = self.lent.popitem()
            if not entry:
                del self[parameter]


def take_over_groups(assigned: Sequence[ParamGroup], run: Run) -> None:
    """The optimizers inside hold our own dicts, so those get the options of any replacement."""
    ours = [group.options for group in run.groups]
    members = ([list(map(id, group["params"])) for group in side] for side in (assigned, ours))
    if next(members) != next(members):
        raise RuntimeError(
            "`param_groups` was replaced by groups of other parameters: use `add_param_group` or "
            "`requires_grad`, or build a new optimizer"
        )
    for group, options in zip(assigned, ours, strict=True):
        options |= options_of(group)
    run.param_groups[:] = ours
