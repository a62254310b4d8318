"""What some work would cost on a GPU: its launches, its waits for the device, and its memory."""

import weakref
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The host needs a value from these, if only for the size of the result.
_READ_BACK = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "_coalesce")
_READ_BACK += ("unique_consecutive", "lift_fresh")  # the last is `torch.tensor(..., device=...)`


class Meter(TorchDispatchMode):
    """It counts by CUDA's rules, whichever the device."""

    def __init__(self, device):
        super().__init__()
        self.device, self.launches, self.waits, self.peak = device, Counter(), Counter(), 0
        self._sizes = weakref.WeakKeyDictionary()
        tolist = torch.Tensor.tolist

        def counted(tensor):  # a CPU tensor's reaches no operation
            self.waits["tolist"] += tensor.is_cpu and device.type == "cpu"
            return tolist(tensor)

        self._patch = mock.patch.object(torch.Tensor, "tolist", counted)

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        result = operation(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        here = [tensor.device.type == self.device.type for tensor in inputs + outputs]
        if not any(here):
            return result
        if self._waits(name, args, kwargs, inputs, outputs):
            self.waits[name] += 1
        elif name.startswith("_foreach") and not _is_one_kernel(name, args):
            self.launches[name] += len(args[0])
        elif not (operation.is_view or "empty" in name or not (outputs or name.endswith("_"))):
            self.launches[name] += 1
        self._note_memory(inputs, outputs)
        return result

    def _waits(self, name, args, kwargs, inputs, outputs):
        if name == "repeat_interleave":
            return kwargs.get("output_size") is None
        if name.startswith("index") and any(t.dtype == torch.bool for t in _tensors(args[1:2])):
            return True
        if name in ("_to_copy", "copy_"):
            source, is_async = inputs[-1], kwargs.get("non_blocking") or args[2:] == (True,)
            return source.device != outputs[0].device and not (source.is_cpu and is_async)
        is_mixed = len({tensor.device for tensor in inputs if tensor.dim()}) > 1
        return name in _READ_BACK or is_mixed

    def _note_memory(self, inputs, outputs):
        def storages(tensors):
            here = (t for t in tensors if t.device.type == self.device.type and not t.is_sparse)
            return {tensor.untyped_storage() for tensor in here}

        self._sizes.update({new: new.nbytes() for new in storages(outputs) - storages(inputs)})
        self.peak = max(self.peak, sum(self._sizes.values()))


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _is_one_kernel(name, args):
    """Unless its lists are alike, CUDA runs a `_foreach` operation tensor by tensor."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and _tensors(arg)]
    layouts = {tuple(_layout(tensor) for tensor in own) for own in lists}
    dtypes = [{tensor.dtype for tensor in _tensors(arg)} for arg in args if _tensors(arg)]
    if name != "_foreach_copy_":  # which converts
        dtypes = [set.union(*dtypes)]
    return len(layouts) == 1 and all(len(own) == 1 for own in dtypes)


def _layout(tensor):
    strides = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.shape, tuple(stride for size, stride in strides if size > 1)
