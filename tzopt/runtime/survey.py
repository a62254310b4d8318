"""A model's parameters and tables, under the names that its author gave them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from tzopt.config.diagnostics import ConfigError
from tzopt.plan.facts import ParameterFacts
from tzopt.tables import discover, internals
from tzopt.tables.table import Kernel, Table

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


class Survey:
    """One walk over a model, through DDP, DMP, FSDP2 and `torch.compile`."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"expected the model, a torch.nn.Module, not a {type(model).__name__}; "
                "parameter groups go in `params=`"
            )
        self.model = model
        self.kernels: list[Kernel] = []
        self.ddp_wrappers: list[DistributedDataParallel] = []
        self.fsdp_modules: list[nn.Module] = []
        self._tables: dict[nn.Parameter, Table] = {}
        self._names: dict[nn.Parameter, list[str]] = {}
        self._in_norms: set[nn.Parameter] = set()
        self._visit(model, "", None, False, ())
        self.tables = list(self._tables.values())
        dense = {p: tuple(names) for p, names in self._names.items() if p not in self._tables}
        self.trainable = {p: names for p, names in dense.items() if p.requires_grad}
        self.untrainable = {p: names for p, names in dense.items() if not p.requires_grad}

    def facts(self, parameter: nn.Parameter) -> ParameterFacts:
        names = self.trainable[parameter]
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"`{names[0]}` is lazy: run one batch through the model first")
        return ParameterFacts(
            names,
            tuple(parameter.shape),
            parameter.element_size(),
            parameter.device.type,
            parameter in self._in_norms,
            parameter.is_floating_point() and parameter.is_contiguous(),
            is_distributed(parameter),
        )

    def _visit(
        self,
        module: nn.Module,
        path: str,
        ranks: ProcessGroup | None,
        managed: bool,
        parents: tuple[nn.Module, ...],
    ) -> None:
        if self._found_tables(module, path, ranks, managed):
            return
        self._refuse_unsupported(module, path)
        if isinstance(module, DistributedDataParallel):
            self.ddp_wrappers.append(module)
            ranks = module.process_group
        if internals.is_a(module, "FSDPModule"):
            self.fsdp_modules.append(module)
            reshard(module)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self._names.setdefault(parameter, []).append(path + name)
                if isinstance(module, _NORMS):
                    self._in_norms.add(parameter)
        wrapped, parents = internals.wrapped_child(module), (*parents, module)
        managed = internals.manages_collisions(module)
        for name, child in module._modules.items():
            if child is not None and child not in parents:
                inner = path if name == wrapped else f"{path}{name}."
                self._visit(child, inner, ranks, managed, parents)

    def _found_tables(
        self, module: nn.Module, path: str, ranks: ProcessGroup | None, managed: bool
    ) -> bool:
        """Note the module's tables. Returns whether they are all there is to it."""
        if discover.is_sharded_collection(module):
            tables, kernels = discover.sharded_tables(module, path, managed)
            if tables and tables[0].parameter not in self._tables:
                self.kernels += kernels
        elif discover.is_collection(module):
            tables = discover.collection_tables(module, path, ranks, managed)
            for table in tables:
                self._add(table)
            return False  # a subclass may have parameters of its own
        elif discover.is_plain_table(module):
            self._add(discover.plain_table(module, path, ranks))
            return False
        else:
            return False
        for table in tables:
            self._add(table)
        return True

    def _add(self, table: Table) -> None:
        known = self._tables.setdefault(table.parameter, table)
        if known is table or (known.collection is not None and table.collection is None):
            return
        names = tuple(dict.fromkeys(known.facts.names + table.facts.names))
        known.facts = replace(known.facts, names=names)
        known.modules += [module for module in table.modules if module not in known.modules]

    @staticmethod
    def _refuse_unsupported(module: nn.Module, path: str) -> None:
        name = f"`{path.removesuffix('.')}`" if path else "the model"
        if internals.is_a(module, "FullyShardedDataParallel"):
            raise ConfigError(
                f"{name} is wrapped in FSDP1, which flattens parameters and so hides their names "
                "and shapes: use `torch.distributed.fsdp.fully_shard`"
            )
        if discover.is_foreign_kernel(module):
            raise ConfigError(
                f"{name} is a fused kernel with an optimizer of its own, which the config would "
                "not reach: use an `EmbeddingBagCollection` or `EmbeddingCollection`"
            )


def is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor) not in (nn.Parameter, torch.Tensor) and internals.is_a(tensor, "DTensor")


def reshard(fsdp_module: nn.Module) -> None:
    """After a forward pass with no backward, FSDP2 shows gathered copies of its parameters."""
    fsdp_module.reshard()  # type: ignore[operator]
