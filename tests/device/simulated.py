"""A second device for a CPU build of torch. Its tensors are ordinary ones, over host memory.

Each operation runs the CPU's kernel on that memory. As on CUDA, one that mixes devices is refused.
"""

import pkgutil
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_CLONE = torch.UntypedStorage.clone
_TAKE_HOST_TENSORS = ("copy_", "index", "index_put", "index_put_")
_MAKE_SPARSE = "_sparse_coo_tensor_with_dims_and_tensors"
# These only arrange memory that exists, so the CPU's kernels serve any device.
_SET = "set_.source_Storage_storage_offset"
_DENSE_LAYOUTS = ("as_strided", "view", "_reshape_alias", "resize_", _SET)
_SPARSE_LAYOUTS = (_MAKE_SPARSE, "_indices", "_values", "indices", "values", "is_coalesced")


class SimulatedDevice(TorchDispatchMode):
    """Making one changes the process for good: torch then believes that it has an accelerator."""

    def __init__(self):
        super().__init__()
        _setup_privateuseone_for_python_backend("sim")
        self.device = torch.device("sim:0")
        stream = SimpleNamespace(synchronize=lambda: None)  # for torch.distributed.checkpoint
        torch.sim.current_stream, torch.sim.stream = lambda *_: stream, nullcontext
        self._kernels = torch.library.Library("aten", "IMPL")
        for layout, names in {"": _DENSE_LAYOUTS, "Sparse": _SPARSE_LAYOUTS}.items():
            on_cpu = DispatchKeySet(getattr(DispatchKey, f"{layout}CPU"))
            for name in names:
                overload = name if "." in name else f"{name}.default"
                operation = pkgutil.resolve_name(f"torch:ops.aten.{overload}")
                kernel = partial(operation.redispatch, on_cpu)
                self._kernels.impl(operation, kernel, f"{layout}PrivateUse1")
        # `torch.tensor(values, device=...)` and those kernels call these past any mode.
        for operation in torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default:
            self._kernels.impl(operation, partial(self._allocate, operation), "PrivateUse1")
        self._kernels.impl(
            "_copy_from", lambda host, to, *_: _on_host(to).copy_(host), "PrivateUse1"
        )
        torch.autograd.set_multithreading_enabled(False)  # a thread for the device would abort
        # Only C++ can give a device an allocator, which `copy.deepcopy` would ask for a storage.
        torch.UntypedStorage.clone = lambda storage: self._clone(storage)
        # So that `model.to` keeps each parameter object, as it does for CUDA.
        for key in "PrivateUse1", "AutogradPrivateUse1":
            self._kernels.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        ours = [tensor for tensor in tensors if tensor.device == self.device]
        target = kwargs.get("device")
        ends_here = bool(ours) if target is None else target.type == self.device.type
        is_layout = operation.is_view or name in (*_SPARSE_LAYOUTS, "set_")
        if is_layout or name == "_has_compatible_shallow_copy_type" or not (ours or ends_here):
            return operation(*args, **kwargs)
        for other in (tensor for tensor in tensors if ours and tensor.device != self.device):
            is_scalar = other.dim() == 0 and not name.startswith("_fused")
            if not (is_scalar or name in _TAKE_HOST_TENSORS):
                raise RuntimeError(f"{name} got tensors on two devices, sim and {other.device}")

        twins = {id(tensor): _on_host(tensor) for tensor in ours}
        originals = {id(twins.get(id(tensor), tensor)): tensor for tensor in tensors}

        def inward(leaf):
            is_our_device = isinstance(leaf, torch.device) and leaf.type == self.device.type
            return torch.device("cpu") if is_our_device else twins.get(id(leaf), leaf)

        def outward(leaf):
            if id(leaf) not in originals:
                return self._on_device(leaf) if torch.is_tensor(leaf) and ends_here else leaf
            original = originals[id(leaf)]
            if original.is_sparse or original.shape != leaf.shape:  # it has new memory
                original.data = self._on_device(leaf)
            return original

        return tree_map(outward, operation(*tree_map(inward, args), **tree_map(inward, kwargs)))

    def _allocate(self, operation, *layout, dtype=None, **_):
        return self._on_device(operation(*layout, dtype=dtype))

    def _on_device(self, host):
        if host.is_sparse:
            return _sparse_like(host, self._on_device)
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
        storage = self._over(host.untyped_storage())
        return tensor.set_(storage, host.storage_offset(), host.shape, host.stride())

    def _over(self, memory):
        place = memory.data_ptr(), self.device, memory.nbytes()
        storage = torch._C._construct_storage_from_data_pointer(*place)
        storage.on_host = memory
        return storage

    def _clone(self, storage):
        if storage.device == self.device:
            return self._over(_CLONE(storage.on_host))
        return _CLONE(storage)


def _on_host(tensor):
    if tensor.is_sparse:
        return _sparse_like(tensor, _on_host)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().on_host, *layout)


def _sparse_like(like, move):
    indices, values = move(like._indices()), move(like._values())
    options = {"dtype": values.dtype, "layout": torch.sparse_coo, "device": values.device}
    return getattr(torch.ops.aten, _MAKE_SPARSE)(
        *(len(indices), values.dim() - 1, like.shape, indices, values),
        is_coalesced=like.is_coalesced(),
        **options,
    )
