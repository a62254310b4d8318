"""Reading pickles without calling anything that they name."""

from __future__ import annotations

import io
import pickle
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from tzopt.snapshot import CheckpointError
from tzopt.torch_internals import NAMES_IN_AN_INDEX

_PLAIN_NAMES = {
    "torch": {"Size"},
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}
_DEQUE_MARK = "tzopt_deque"


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in (_PLAIN_NAMES | NAMES_IN_AN_INDEX).get(module, ())):
            raise pickle.UnpicklingError(f"it names `{module}.{name}`, which no index needs")
        return super().find_class(module, name)


def load_index(data: bytes) -> Any:
    return _IndexUnpickler(io.BytesIO(data)).load()


def load_value(stream: io.BytesIO, name: str, weights_only: bool) -> Any:
    """With `weights_only`, it may hold plain data, tensors, and numpy's arrays and scalars."""
    if not weights_only:
        return torch.load(stream, weights_only=False)
    known = [*_numpys(), frozenset, (_deque_as_list, "collections.deque")]
    allowed = [item for item in known if item not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(allowed):
        try:
            value = torch.load(stream, weights_only=True, map_location="cpu")
        except pickle.UnpicklingError as error:
            stream.seek(0)
            found = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
            what = f"objects that are made by calling {', '.join(sorted(found))}"
            problem = f"holds {what if found else 'more than plain data'}"
            if ".state." in name and not name.startswith(("model.", "extra")):
                problem = f"is a custom optimizer's state, and {problem}. If"
            else:
                problem += ". Use plain data, tensors and numpy's arrays; or, if"
            raise CheckpointError(
                f"`{name}` {problem} you trust the checkpoint, pass `weights_only=False` to the "
                "save and to the load"
            ) from error
    return _with_deques(value) if b"collections\ndeque" in stream.getvalue() else value


def _numpys() -> list[Any]:
    makers = [numpy.empty(0).__reduce__()[0], numpy.float32(0).__reduce__()[0]]
    # numpy 2 has moved them, and a checkpoint may be from either.
    homes = ("numpy.core.multiarray", "numpy._core.multiarray")
    named = [(maker, f"{home}.{maker.__name__}") for maker in makers for home in homes]  # type: ignore[union-attr]
    dtypes = {type(numpy.dtype(code)) for code in numpy.typecodes["All"] if code not in "OV"}
    return [*named, numpy.ndarray, numpy.dtype, *dtypes]


def _deque_as_list(items: Iterable[Any] = (), maxlen: int | None = None) -> list[Any]:
    """It stands for `deque` in a pickle, since with `weights_only` torch can fill only a list."""
    return [_DEQUE_MARK, maxlen, *items]


def _with_deques(value: Any) -> Any:
    """The reverse, at any depth. Dicts are changed in place."""
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _with_deques(item)
    elif type(value) in (list, tuple):
        items = [_with_deques(item) for item in value]
        is_deque = items and isinstance(items[0], str) and items[0] == _DEQUE_MARK
        return deque(items[2:], items[1]) if is_deque else type(value)(items)
    return value
