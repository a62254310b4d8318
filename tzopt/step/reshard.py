"""What FSDP2 keeps beside its shards: gathered weights, and gradients that it holds back."""

from __future__ import annotations

from tzopt.step.run import Run
from tzopt.step.stage import Stage, Update
from tzopt.torch_internals import drop_fsdp_gradients


class Reshard(Stage):
    @classmethod
    def is_needed(cls, run: Run) -> bool:
        return bool(run.inventory.fsdp_modules)

    def apply(self, update: Update) -> None:
        self.run.inventory.reshard()

    def abandon(self) -> None:
        drop_fsdp_gradients(self.run.inventory.fsdp_modules)
        self.run.inventory.reshard()
