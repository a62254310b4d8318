"""Whether a table is updated by FBGEMM's kernel, in the backward pass, or by us, in `step()`."""

from __future__ import annotations

from typing import Literal

from tzopt.config.diagnostics import ConfigError
from tzopt.plan import catalog
from tzopt.plan.facts import TableFacts
from tzopt.plan.rules import Rule
from tzopt.protos import optimizer_pb2
from tzopt.protos.train_pb2 import TrainConfig

Update = Literal["IN_BACKWARD", "AT_STEP"]


def choose_update(config: TrainConfig, rule: Rule, table: TableFacts) -> tuple[Update, str]:
    """The way to update a table under a rule that is not frozen, and the reason for it."""
    asked, name = config.sparse_optimizer.update, table.names[0]
    obstacle = _obstacle(config, rule, table)
    if asked == optimizer_pb2.IN_BACKWARD:
        if obstacle:
            raise ConfigError(
                f"`update: IN_BACKWARD` cannot train table `{name}`: {obstacle}. "
                "Remove `update`, and AUTO will choose AT_STEP for it"
            )
        return "IN_BACKWARD", "the config asks for it"
    if asked == optimizer_pb2.AT_STEP:
        obstacle = "the config asks for it"
    elif not obstacle and config.gradient_accumulation_steps > 1:
        obstacle = "the fused kernel cannot accumulate gradients"
    if not obstacle:
        return "IN_BACKWARD", "the fused kernel honours every setting"
    if table.needs_kernel:
        raise ConfigError(
            f"table `{name}` would be updated AT_STEP ({obstacle}), which cannot be done right, "
            f"since {table.needs_kernel}. Give it settings that the fused kernel can honour"
        )
    return "AT_STEP", obstacle


def clips_tables(config: TrainConfig) -> bool:
    clipping = config.grad_clipping
    return clipping.include_tables and clipping.clipping_type.lower() != "none"


def exceptions(rule: Rule, table: TableFacts, update: Update) -> list[str]:
    """The ways in which this table trains otherwise than it would somewhere else."""
    assert rule.optimizer
    entry, found = catalog.SPARSE[rule.optimizer], []
    if update == "IN_BACKWARD":
        found.append("IN_BACKWARD updates a table once for each time that a step looks it up")
        if entry.counts_steps:
            found.append("the fused kernel's step count includes evaluation passes")
        if entry.has_trust_ratio:
            found.append("fused LAMB has no guard for a zero row or a zero update")
    elif table.itemsize < 4:
        found.append("AT_STEP rounds half-precision rows to the nearest value, not stochastically")
    if entry.is_row_wise and table.column_shards > 1:
        found.append(
            f"row statistics of `{table.names[0]}` are taken over each of its "
            f"{table.column_shards} column shards, as in FBGEMM"
        )
    return found


def _obstacle(config: TrainConfig, rule: Rule, table: TableFacts) -> str | None:
    """Why the fused kernel cannot do what the config says, if it cannot."""
    assert rule.optimizer
    settings = rule.settings
    if table.placement != "sharded":
        return "it is not sharded" if table.placement == "unsharded" else "it is data-parallel"
    if table.device not in catalog.SPARSE[rule.optimizer].fused_on:
        return f"TorchRec has no fused {rule.optimizer} on {table.device}"
    decays = settings.get("weight_decay_mode", "NONE") != "NONE" and settings["weight_decay"]
    if decays and table.device == "cpu":
        return "FBGEMM's CPU kernel drops `weight_decay`"
    if config.HasField("grad_scaler"):
        return "the fused kernel cannot unscale gradients"
    if clips_tables(config):
        return "`include_tables` needs every gradient before any update"
    return None
