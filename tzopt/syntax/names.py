"""What an unknown name was probably meant to be."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from tzopt.diagnostics import listing, nearest
from tzopt.syntax import schema

# In a TorchEasyRec `train_config`, these are the trainer's business.
_TRAINER_FIELDS = {
    "save_checkpoints_steps",
    "save_checkpoints_epochs",
    "keep_checkpoint_max",
    "fine_tune_checkpoint",
    "fine_tune_ckpt_param_map",
    "log_step_count_steps",
    "is_profiling",
    "use_tensorboard",
    "tensorboard_summaries",
    "cudnn_allow_tf32",
    "cuda_matmul_allow_tf32",
    "global_embedding_constraints",
    "mixed_precision",
    "delta_embedding_dump_config",
}

# What other libraries call each of our fields. Of two that share a synonym, the likelier is first.
_SYNONYMS = {
    "lr": ("learning_rate",),
    "eps": ("epsilon",),
    "beta1": ("b1",),
    "beta2": ("b2",),
    "weight_decay": ("wd",),
    "decay_factor": ("gamma", "decay_rate"),
    "decay_size": ("decay_steps", "step_size", "transition_steps"),
    "T_max": ("decay_steps",),
    "warmup_size": ("warmup_steps", "num_warmup_steps"),
    "min_learning_rate": ("eta_min", "min_lr", "end_value"),
    "boundaries": ("milestones",),
    "schedule_sizes": ("milestones",),
    "grad_clipping": ("max_grad_norm",),
    "num_steps": ("max_steps",),
    "gradient_accumulation_steps": ("grad_accum", "accumulation_steps", "accumulate_grad_batches"),
    "num_epochs": ("epochs",),
    "regex_pattern": ("regex", "pattern"),
    "frozen": ("freeze",),
    "table_optimizers": ("part_optimizers",),
    "part_optimizers": ("table_optimizers",),
    "table": ("module",),
}
_ADVICE = {
    "betas": "write `beta1` and `beta2`, each on its own",
    "gradient_clipping": "it is for sparse optimizers; `grad_clipping { }` clips dense gradients",
    "max_norm": "`grad_clipping { }` limits the gradients' norm; nothing here caps a row's weights",
    "max_grad_norm": 'write `grad_clipping { clipping_type: "norm" }` beside the optimizer blocks',
    "num_training_steps": "set `num_steps` for the run, or the decay's length without the warmup",
    "min_lr_ratio": "write `segmented_learning_rate { segments { to_factor: 0.1 shape: COSINE } }`",
    "decay_ratio": (
        "write `segmented_learning_rate { start: 0 segments { to_factor: 1 size: 100 } segments {} "
        "segments { to: 0 ratio: 0.2 } }`, which warms up, holds, and decays in the last fifth"
    ),
    "one_cycle": (
        "write `segmented_learning_rate { start_factor: 0.04 segments { to_factor: 1 ratio: 0.3 "
        "shape: COSINE } segments { to_factor: 4e-6 shape: COSINE } }`"
    ),
    "reduce_on_plateau": (
        "write `plateau_learning_rate { factor: 0.1 patience: 10 }`, and call "
        "`optimizer.report(metric)`"
    ),
}
_SAME_ADVICE = {
    **dict.fromkeys(("min_lr_rate", "min_lr_factor", "final_lr_frac"), "min_lr_ratio"),
    **dict.fromkeys(("wsd", "warmup_stable_decay"), "decay_ratio"),
    **dict.fromkeys(("total_size", "total_steps"), "num_training_steps"),
    "onecycle": "one_cycle",
    "reduce_lr_on_plateau": "reduce_on_plateau",
}
_CHOICES = {
    "optimizer": ("optimizers", ("optimizer", "optimiser")),
    "learning_rate": ("schedules", ("learning_rate", "_lr", "schedule", "scheduler")),
}


class Guess(NamedTuple):
    help: str
    name: str | None = None
    """What to write in its place."""
    oneof: str | None = None
    """The oneof of this message that it was meant to be a member of."""
    is_ours: bool = True
    """Whether the name is, or is close to, one of the schema's."""
    is_misplaced: bool = False
    """Whether the name is right, and only stands at the wrong depth."""


def snake_case(name: str) -> str:
    if name.islower():
        return name
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in name)


def belongs_to_trainer(name: str) -> bool:
    return name in _TRAINER_FIELDS or name.startswith("save_checkpoints_")


def guess(descriptor: schema.Descriptor, name: str, beside: Iterable[str]) -> Guess:
    """Advice on a name that `descriptor` has no field for, and that stands `beside` others."""
    names = [field.name for field in descriptor.fields]
    for known in names:
        if known.lower() == name.lower():
            return Guess(f"letter case matters: write `{known}`", known)
    is_clipping = "clipping_type" in names and name in ("max_norm", "max_grad_norm")
    synonyms = [known for known, theirs in _SYNONYMS.items() if name in theirs]
    for known in ["max_gradient"] if is_clipping else synonyms:
        if known in names:
            return Guess(f"here it is called `{known}`", known)
    stem = name.removesuffix("_learning_rate").removesuffix("_lr")
    if advice := _ADVICE.get(_SAME_ADVICE.get(stem, stem)):
        return Guess(advice)
    if choice := _guess_choice(descriptor, name):
        return choice
    for neighbour in beside:
        field = schema.field_named(descriptor, neighbour)
        if field and field.message_type and schema.field_named(field.message_type, name):
            return Guess(f"it belongs inside `{neighbour}`")
    if other := _only_in_other_block(descriptor, name):
        return Guess(f"only `{other}` has that: remove it, or check the braces")
    home = _home(schema.ROOT, name)
    is_root = descriptor is schema.ROOT
    has_optimizer = "optimizer" in descriptor.oneofs_by_name
    slips = [known for known in names if not _means_another(name, known)]
    if home is None and (near := nearest(name, slips, cutoff=0.8 if is_root else 0.7)):
        return Guess(f"did you mean `{near[0]}`?", near[0])
    if home is not None and (is_root or has_optimizer):
        inside = _home(descriptor, name) or home
        place = f"inside a block such as `{inside}`" if inside else "beside the optimizer blocks"
        return Guess(f"it belongs {place}", is_misplaced=True)
    for known in synonyms:
        if has_optimizer and (block := _home(descriptor, known)):
            return Guess(f"here it is called `{known}`, inside a block such as `{block}`")
    if is_root:
        near = nearest(name, _TRAINER_FIELDS, cutoff=0.8)
        help = f"did you mean `{near[0]}`?" if near else "remove it, unless your trainer reads it"
        return Guess(help, near[0] if near else None, is_ours=False)
    if any(schema.field_named(_block(block), name) for block in schema.BLOCKS):
        return Guess("it belongs beside this block, not in it", is_misplaced=True)
    if name == "lr":
        return Guess("it belongs in the optimizer, and the schedule starts from it")
    plain = [field.name for field in descriptor.fields if not field.containing_oneof]
    choices = "".join(f", and one of the {_CHOICES[oneof.name][0]}" for oneof in descriptor.oneofs)
    return Guess(f"its fields are {listing(plain, len(plain))}{choices}")


def _means_another(name: str, known: str) -> bool:
    """`beta3` is no slip for `beta2`, `T_min` for `T_max`, nor `step_size` for `hold_size`."""
    (start, _, end), (known_start, _, known_end) = name.rpartition("_"), known.rpartition("_")
    if start and end == known_end and not nearest(start, [known_start], cutoff=0.7):
        return True
    ours, theirs = (re.findall(r"\d+|(?<![a-z])m(?:in|ax)(?![a-z])", n) for n in (name, known))
    return bool(ours and theirs) and ours != theirs


def _block(name: str) -> schema.Descriptor:
    return schema.ROOT.fields_by_name[name].message_type


def _only_in_other_block(descriptor: schema.Descriptor, name: str) -> str | None:
    """The block that alone has this field, if `descriptor` occurs only in the other."""
    inside = {block: [d for _, d in schema.messages(_block(block))] for block in schema.BLOCKS}
    here = [block for block in schema.BLOCKS if descriptor in inside[block]]
    there = [block for block in schema.BLOCKS if _home(_block(block), name) is not None]
    return there[0] if len(here) == len(there) == 1 and here != there else None


def _home(under: schema.Descriptor, name: str) -> str | None:
    """The path of the nearest message that has this field."""
    return next((path for path, d in schema.messages(under) if schema.field_named(d, name)), None)


def _guess_choice(descriptor: schema.Descriptor, name: str) -> Guess | None:
    """Advice on what looks like an optimizer or a schedule, with a list of all that exist."""
    for oneof, (noun, endings) in _CHOICES.items():
        members = schema.members(descriptor, oneof)
        if not members:
            continue
        every = f"the {noun} here are {listing(members, len(members))}"
        for side in ("dense", "sparse"):
            if oneof == "optimizer" and name in schema.members(_block(f"{side}_optimizer"), oneof):
                return Guess(f"that is a {side} optimizer; {every}", oneof=oneof)
        if _home(schema.ROOT, name) is not None:
            continue
        # The shared suffix would make every member look close, so compare what precedes it.
        stem = name.lower().removesuffix(f"_{oneof}").removesuffix("_lr")
        stems = [member.removesuffix(f"_{oneof}") for member in members]
        near = nearest(stem, stems) or [s for s in stems if s.startswith(stem + "_")]
        near = [f"{s}_{oneof}" for s in near]
        closest = nearest(name, descriptor.fields_by_name, cutoff=0.9)
        if closest and closest[0] not in members:
            continue
        if near := near or closest:
            return Guess(f"did you mean `{near[0]}`? {every.capitalize()}", near[0], oneof)
        if name.endswith(endings):
            return Guess(every, oneof=oneof)
    return None
