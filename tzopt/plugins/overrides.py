"""bitsandbytes' settings for single parameters, such as 32-bit state for its `StableEmbedding`.

It looks them up in one manager for the whole process, by a parameter's `id` and by its position in
the groups. A stand-in has another `id`, and every other instance has the same positions.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor


def takes_overrides(optimizer: object) -> bool:
    return hasattr(optimizer, "check_overrides")


def pass_on_overrides(optimizer: Any, parameters: Mapping[Tensor, Tensor]) -> None:
    """Give it a manager of its own, for a step. `parameters` has each stand-in's parameter."""
    shared = type(optimizer.mng).get_instance()
    of_modules = {
        id(getattr(module, name)): settings
        for module, name, settings in shared.module_weight_config_triple
    }
    optimizer.mng = copy.copy(shared)
    optimizer.mng.initialize()
    for group_index, group in enumerate(optimizer.param_groups):
        for index, stand_in in enumerate(group["params"]):
            key = id(parameters.get(stand_in, stand_in))
            settings = of_modules.get(key, {}) | shared.pid2config.get(key, {})
            optimizer.mng.index2config[group_index, index] = settings
