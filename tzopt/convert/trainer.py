"""The arguments of transformers' Trainer, and of the tools that are built on it."""

from __future__ import annotations

from tzopt.convert.keys import Fields, Given, Keys
from tzopt.convert.left_out import find_rate, report_left_out
from tzopt.convert.trainer_optimizers import optimizer_of
from tzopt.convert.trainer_schedules import Training, schedule_of
from tzopt.convert.trainer_tools import AXOLOTL, FACTORY_V1, SWIFT, Tool
from tzopt.diagnostics import nearest, quote

_OPTIMIZER_KEYS = (
    *("learning_rate", "optim", "optim_args", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "warmup_steps", "warmup_ratio"),
    *("lr_scheduler_type", "lr_scheduler_kwargs"),
)
_AXOLOTL_KEYS = ("optimizer", "lr_scheduler", "cosine_min_lr_ratio", "cosine_constant_lr_ratio")
_RUN_KEYS = ("max_steps", "num_train_epochs", "gradient_accumulation_steps")
_KEYS_TO_SPELL = (*_OPTIMIZER_KEYS, *_AXOLOTL_KEYS, *_RUN_KEYS)
_MOST_KEYS_SPELT = 1000  # several times what any tool has; comparing names is slow
_A_PLUGIN = "remove it, and name that optimizer in the result's `custom_optimizer`"
_A_RULE = 'remove it, and add a rule such as `part_optimizers { module: "lm_head" lr_scale: 0.5 }`'
_SEGMENTS = "remove it, and draw the curve with `segmented_learning_rate`"
_OTHER_RECIPES = {
    **dict.fromkeys(("use_galore", "use_apollo", "use_badam", "use_adam_mini"), _A_PLUGIN),
    **dict.fromkeys(("optim_target_modules", "optim_config"), _A_PLUGIN),
    **dict.fromkeys(("embedding_lr", "embedding_lr_scale", "lr_groups"), _A_RULE),
    **dict.fromkeys(("lr_quadratic_warmup", "lr_scheduler_config"), _SEGMENTS),
    **dict.fromkeys(("jagged_restart_steps", "relora_steps", "relora"), _SEGMENTS),
    "use_muon": "remove it, and add a rule with `muon_optimizer` for the matrices",
    "lisa_n_layers": "remove it, and freeze the layers from your trainer",
}


def refuse_other_kinds(args: Keys) -> None:
    """Such as torchtune's or Megatron's, to which Trainer's defaults would give another run."""
    if "learning_rate" not in args and (rate := find_rate(args)):
        message = (
            f"this is no file for Trainer or a tool built on it: its rate is {quote(rate.path)}, "
            "and not a `learning_rate` at the top level"
        )
        help = "if it holds Trainer's arguments, move them up; else start from `tzopt list adamw`"
        args.report.abandon("wrong-format", rate.entry.span, message, help)
    if not any(name in args for name in (*_KEYS_TO_SPELL, "per_device_train_batch_size")):
        message = "there are no training arguments at the top level, such as `learning_rate`"
        args.refuse("", message, "give a Trainer's YAML or JSON, or an EasyRec pipeline")


def convert(args: Keys, steps: int | None, tool: Tool) -> Fields:
    args.defaults = tool.defaults
    for name, help in _OTHER_RECIPES.items():
        if args.is_on(name):
            args.refuse_key(name, help)
    max_steps = max(args.count("max_steps", -1).value, 0)
    steps = steps or max_steps or None
    config = _factory_v1(args) if tool is FACTORY_V1 else _trainer(args, steps, tool)
    config |= _run(args, steps, tool, has_max_steps=bool(max_steps))
    config["grad_clipping"] = _clipping(args, tool)
    for name in ("deepspeed", "use_distributed_optimizer"):
        if args.is_on(name):
            message = f"with `{name}`, settings outside this file may replace these"
            args.warn(name, message, "hold the result against that engine's own")
    known = (*_OPTIMIZER_KEYS, *_AXOLOTL_KEYS) if tool is AXOLOTL else _OPTIMIZER_KEYS
    for name in args.unread():
        if name in known and args.is_on(name):
            message = f"`{name}` does nothing beside the other arguments, so it is left out"
            args.warn(name, message, "check that this is meant", "no-effect")
    _warn_of_misspelt_keys(args)
    report_left_out(args)
    return config


def _warn_of_misspelt_keys(args: Keys) -> None:
    """Other keys are skipped as the trainer's, which would hide a slip in one of ours."""
    absent = [name for name in _KEYS_TO_SPELL if name not in args]
    for name in args.unread()[:_MOST_KEYS_SPELT]:
        if name not in _KEYS_TO_SPELL and (meant := nearest(name, absent, cutoff=0.9)):
            message = f"{quote(name)} is skipped, since `convert` does not know it"
            args.warn(name, message, f"did you mean `{meant[0]}`?", "unknown-setting")


def _trainer(args: Keys, steps: int | None, tool: Tool) -> Fields:
    if "learning_rate" not in args:
        message = "there is no `learning_rate`, so this takes Trainer's 5e-05"
        args.warn("", message, "add it: other tools and TRL have other defaults", "default-lr")
    lr, has_lora_plus = args.number("learning_rate", 5e-5), args.is_on("loraplus_lr_ratio")
    # axolotl leaves LoRA+'s groups to peft, and does not tell it the decay.
    decays = not (has_lora_plus and tool is AXOLOTL)
    decay = args.number("weight_decay", 0.0) if decays else Given(0.0, args.span)
    block = optimizer_of(args, tool.key("optim"), lr, decay)
    block |= schedule_of(Training(args, lr.value, steps, tool))
    if args.is_on("pure_bf16"):  # LLaMA-Factory's, which otherwise trains in fp32
        block["half_precision"] = Given("NATIVE", args.at("pure_bf16"))
    if not has_lora_plus:
        args.is_on("loraplus_lr_embedding")  # which dumps hold, and only LoRA+ reads
        return {"dense_optimizer": block}
    if decay.value:
        message = "under LoRA+, norms that train may have weight decay, and here they have none"
        args.warn("loraplus_lr_ratio", message, "if they train, check the result's `no_decay`")
    block["part_optimizers"] = _lora_plus_rules(args, lr.value, tool)
    return {"dense_optimizer": block, "allow": "no-match"}  # few models have all these weights


def _lora_plus_rules(args: Keys, lr: float, tool: Tool) -> list[Fields]:
    ratio = args.number("loraplus_lr_ratio")
    rate, span = args.number("loraplus_lr_embedding", 1e-6)
    embeddings = ".*lora_embedding_[AB].*" if tool is AXOLOTL else ".*lora_embedding_B.*"
    return [
        {"regex_pattern": embeddings, "lr_scale": Given(rate / lr if lr else 1.0, span)},
        {"regex_pattern": ".*lora_B.*", "lr_scale": ratio},
        {"min_ndim": 1, "max_ndim": 1, "lr_scale": ratio},
    ]


def _factory_v1(args: Keys) -> Fields:
    """LLaMA-Factory's newer trainer is its own: torch's AdamW as it comes, at a constant rate."""
    adamw = {"lr": args.number("learning_rate", 1e-4), "weight_decay": 0.01}
    return {"dense_optimizer": {"adamw_optimizer": adamw}, "on_nonfinite": "SKIP"}


def _clipping(args: Keys, tool: Tool) -> Fields:
    max_norm, is_null = args.number("max_grad_norm", 1.0), args.is_null("max_grad_norm")
    if is_null and tool is AXOLOTL:
        message = "axolotl takes `max_grad_norm: null` for Trainer's default, and so clips at 1"
        args.warn("max_grad_norm", message, "for no clipping, write 0", "no-effect")
    elif is_null:
        message = "`max_grad_norm: null` is taken for no clipping, as in transformers 4"
        args.warn("max_grad_norm", message, "write 0, which every version accepts")
        max_norm = max_norm._replace(value=0)
    if max_norm.value > 0:
        return {"clipping_type": "norm", "max_gradient": max_norm}
    return {"clipping_type": "none"}  # left out, `tzopt.Trainer` would clip at Trainer's default


def _run(args: Keys, steps: int | None, tool: Tool, has_max_steps: bool) -> Fields:
    run: Fields = {}
    window = _accumulation(args, tool)
    if window.value not in (0, 1):
        # Trainer updates from what is left at the end of each epoch.
        run |= {"gradient_accumulation_steps": window, "partial_window": "FLUSH"}
    if steps:
        run["num_steps"] = Given(steps * max(window.value, 1), args.at("max_steps"))
    epochs = args.number(tool.key("num_train_epochs"), 0.0)
    is_whole = epochs.value >= 1 and epochs.value.is_integer() and not (steps or 0) % epochs.value
    if is_whole and not has_max_steps:  # which would overrule them
        run["num_epochs"] = epochs
    return run


def _accumulation(args: Keys, tool: Tool) -> Given:
    key, outer = "gradient_accumulation_steps", "accelerator_config"
    window = args.count(key, 1)
    if key not in args and (tool is SWIFT or (tool is AXOLOTL and "batch_size" in args)):
        message = f"{tool.title} works out an accumulation from the ranks, which is left out"
        args.warn("batch_size", message, f"set `{key}` in the result")
    if args.is_file_name(outer):
        message = f"`{outer}` names a file, which is not read and may set the accumulation"
        args.warn(outer, message, "write its contents here")
    elif "num_steps" in (inner := args.mapping(outer).block("gradient_accumulation_kwargs")):
        if window.value > 1:
            message = f"Trainer refuses `num_steps` in `{outer}` beside `{key}`"
            args.report.abandon("conflict", inner.at("num_steps"), message, "keep one of them")
        return inner.count("num_steps")
    return window
