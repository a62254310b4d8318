"""TorchRec's optimizer classes, and what to tell a user whose TorchRec does not load."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from importlib import metadata
from typing import Any

from packaging.version import Version

from tzopt.catalog.optimizer import Settings
from tzopt.catalog.sparse import SparseSpec

_CPU_PACKAGES = "pyre-extensions tensordict torchmetrics==1.0.3 tqdm"
# FBGEMM is compiled against one torch. TorchRec has FBGEMM's minor version.
_FBGEMM_MINOR_BEHIND_TORCH = 5
_OLDEST_TORCH = "2.12"  # for tables in TorchRec


def import_torchrec(path: str) -> Any:
    """The TorchRec or FBGEMM object at a dotted path, or an ImportError that says how to get it."""
    try:
        importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
        importlib.import_module("torchrec")
    except Exception as error:  # a library that does not load raises OSError, and worse
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        raise ImportError(
            f"this needs TorchRec and FBGEMM, which do not load ({cause}). {install_advice()}"
        ) from error
    return pkgutil.resolve_name(path)


def matching_series(torch_version: str) -> str:
    """The TorchRec and FBGEMM releases that go with a torch.

    >>> matching_series("2.13.0+cpu")
    '1.8'
    """
    return f"1.{Version(torch_version).minor - _FBGEMM_MINOR_BEHIND_TORCH}"


def install_advice() -> str:
    if sys.platform != "linux":
        return "They have wheels only for Linux; `tzopt.build` trains plain sparse tables anywhere."
    torch_version, first = metadata.version("torch"), ""
    if Version(torch_version).release < Version(_OLDEST_TORCH).release:
        torch_version, first = _OLDEST_TORCH, f"`pip install 'torch=={_OLDEST_TORCH}.*'`, "
    series = matching_series(torch_version)
    return (
        f"Run {first}`pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu`, and then\n"
        f"  with an NVIDIA GPU: pip install 'fbgemm-gpu=={series}.*' 'torchrec=={series}.*'\n"
        f"  without one:        pip install 'fbgemm-gpu-cpu=={series}.*' {_CPU_PACKAGES}"
        f" && pip install --no-deps 'torchrec=={series}.*'"
    )


def sparse_class_and_kwargs(
    spec: SparseSpec, lr: float, settings: Settings
) -> tuple[Any, dict[str, Any]]:
    """The class that TorchRec turns into a fused kernel, and fresh arguments: it changes them."""
    assert spec.class_path
    kwargs = {"lr": lr, **settings}
    kwargs.pop("initial_accumulator_value", None)  # no argument of the kernel's; we fill it in
    if "weight_decay_mode" in kwargs:
        modes = import_torchrec(
            "fbgemm_gpu.split_table_batched_embeddings_ops_training.WeightDecayMode"
        )
        kwargs["weight_decay_mode"] = modes[kwargs["weight_decay_mode"]]
    return import_torchrec(spec.class_path), kwargs
