"""The pipeline stages that one rank holds, as under an interleaved schedule, as one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import nn

from tzopt.model.wrappers import Stages, unwrappings

Model = nn.Module | Sequence[nn.Module]


class _Stages(Stages):
    """Their names stay as they are, unless two have the same: then each gets its number first."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        super().__init__(stages)
        names = [name for stage in self._unwrapped() for name in stage.state_dict()]
        self.are_numbered = len(set(names)) < len(names)

    def _unwrapped(self) -> list[nn.Module]:
        return [unwrappings(stage)[-1] for stage in self]

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        return {
            self.prefix_of(str(index)) + name: value
            for index, stage in enumerate(self._unwrapped())
            for name, value in stage.state_dict(*args, **kwargs).items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        unread = []
        for index, stage in enumerate(self._unwrapped()):
            prefix, names = self.prefix_of(str(index)), stage.state_dict()
            part = {
                name: state_dict[prefix + name] for name in names if prefix + name in state_dict
            }
            result = stage.load_state_dict(part, strict=False)
            unread += [prefix + name for name in result.unexpected_keys]
        return SimpleNamespace(unexpected_keys=unread)


def as_one_model(model: Model) -> nn.Module:
    is_list = isinstance(model, list | tuple) and all(isinstance(m, nn.Module) for m in model)
    if is_list and model:
        return _Stages(model) if len(model) > 1 else model[0]  # type: ignore[arg-type,index]
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected the model, a torch.nn.Module or a list of pipeline stages, not a "
            f"{type(model).__name__}; parameter groups go in `params=`"
        )
    return model
