"""All that we put on a user's model, and taking it off again."""

from __future__ import annotations

from torch import nn

from tzopt.model.hooks import Hook
from tzopt.tables import internals
from tzopt.torch_internals import remove_hooks

RETIRE = "_tzopt_retire"
"""The attribute of a module that tells its updater to let go."""


def detach(model: nn.Module) -> None:
    """Take every hook and tag of tzopt's off `model`, to script, trace or pickle it.

    Build again before training on: until then AT_STEP tables stand still, and IN_BACKWARD ones go
    on at their last rate.
    """
    modules = dict.fromkeys(model.modules())
    for module in list(modules):
        modules |= dict.fromkeys(internals.hidden_modules(module))
    for module in modules:
        attributes = vars(module)
        if retire := attributes.get(RETIRE):
            retire(None)
        for name in [name for name, value in attributes.items() if isinstance(value, Hook)]:
            del attributes[name]
        remove_hooks(module, Hook)
        internals.remove_tags(module)
