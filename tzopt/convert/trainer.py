"""The arguments of transformers' Trainer, and of the tools that are built on it."""

from __future__ import annotations

from tzopt.convert.keys import Fields, Given, Keys
from tzopt.convert.trainer_optimizers import optimizer_of
from tzopt.convert.trainer_schedules import Run, schedule_of
from tzopt.diagnostics import nearest, quote

_OPTIMIZER_KEYS = (
    *("learning_rate", "optim", "optimizer", "optim_args", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "warmup_steps", "warmup_ratio"),
    *("lr_scheduler_type", "lr_scheduler", "lr_scheduler_kwargs"),
    *("cosine_min_lr_ratio", "cosine_constant_lr_ratio"),
)
_RUN_KEYS = ("max_steps", "num_train_epochs", "per_device_train_batch_size")
_KEYS_TO_SPELL = (*_OPTIMIZER_KEYS, "max_steps", "num_train_epochs", "gradient_accumulation_steps")
_MOST_KEYS_SPELT = 1000  # several times what any tool has; comparing names is slow
_A_PLUGIN = "remove it, and name that optimizer in the result's `custom_optimizer`"
_A_RULE = 'remove it, and add a rule such as `part_optimizers { module: "lm_head" lr_scale: 0.5 }`'
_SEGMENTS = "remove it, and draw the curve with `segmented_learning_rate`"
_OTHER_RECIPES = {
    **dict.fromkeys(("use_galore", "use_apollo", "use_badam", "use_adam_mini"), _A_PLUGIN),
    **dict.fromkeys(("optim_target_modules", "optim_config"), _A_PLUGIN),
    **dict.fromkeys(("embedding_lr", "embedding_lr_scale", "lr_groups"), _A_RULE),
    **dict.fromkeys(("lr_quadratic_warmup", "lr_scheduler_config"), _SEGMENTS),
    **dict.fromkeys(("jagged_restart_steps", "relora_steps"), _SEGMENTS),
    "use_muon": "remove it, and add a rule with `muon_optimizer` for the matrices",
    "lisa_n_layers": "remove it, and freeze the layers from your trainer",
}


def convert(args: Keys, steps: int | None) -> Fields:
    if not any(name in args for name in (*_OPTIMIZER_KEYS, *_RUN_KEYS)):
        message = "there are no training arguments at the top level, such as `learning_rate`"
        args.refuse("", message, "give a Trainer's YAML or JSON, or an EasyRec pipeline")
    for name, help in _OTHER_RECIPES.items():
        if args.is_on(name):
            args.refuse(name, f"`{name}` has no equal in a config", help)
    steps = steps or max(args.count("max_steps", -1).value, 0) or None
    is_factory_v1 = "model" in args and "train_dataset" in args and "lr_scheduler_type" not in args
    config = _factory_v1(args, steps) if is_factory_v1 else _trainer(args, steps)
    if (max_norm := args.number("max_grad_norm", 1.0)).value > 0:
        config["grad_clipping"] = {"clipping_type": "norm", "max_gradient": max_norm}
    else:  # left out, `tzopt.Trainer` would clip at Trainer's default
        config["grad_clipping"] = {"clipping_type": "none"}
    for name in ("deepspeed", "use_distributed_optimizer"):
        if args.is_on(name):
            message = f"with `{name}`, settings outside this file may replace these"
            args.warn(name, message, "hold the result against that engine's own")
    for name in args.unread():
        if name in _OPTIMIZER_KEYS and args.is_on(name):
            message = f"`{name}` does nothing beside the other arguments, so it is left out"
            args.warn(name, message, "check that this is meant", "no-effect")
    _warn_of_misspelt_keys(args)
    return config


def _warn_of_misspelt_keys(args: Keys) -> None:
    """Other keys are skipped as the trainer's, which would hide a slip in one of ours."""
    absent = [name for name in _KEYS_TO_SPELL if name not in args]
    for name in args.unread()[:_MOST_KEYS_SPELT]:
        if name not in _KEYS_TO_SPELL and (meant := nearest(name, absent, cutoff=0.9)):
            message = f"{quote(name)} is skipped, since `convert` does not know it"
            args.warn(name, message, f"did you mean `{meant[0]}`?", "unknown-setting")


def _trainer(args: Keys, steps: int | None) -> Fields:
    has_trainers_names = "optim" in args or "lr_scheduler_type" in args
    axolotl_names = ("base_model", "optimizer", "lr_scheduler", "num_epochs")
    is_axolotl = not has_trainers_names and any(name in args for name in axolotl_names)
    if is_axolotl and "base_model" not in args:  # which axolotl requires, so this is a guess
        name = next(name for name in axolotl_names if name in args)
        message = f"`{name}` is axolotl's name, so the result has axolotl's defaults"
        help = "for Trainer's, write `optim`, `lr_scheduler_type` and `num_train_epochs`"
        args.warn(name, message, help)
    if "learning_rate" not in args:
        message = "there is no `learning_rate`, so this takes Trainer's 5e-05"
        args.warn("", message, "add it: TRL's trainers have other defaults", "default-lr")
    lr = args.number("learning_rate", 5e-5)
    block = optimizer_of(args, "optimizer" if is_axolotl else "optim", lr)
    block |= schedule_of(Run(args, lr.value, steps, is_axolotl))
    if args.is_on("loraplus_lr_ratio"):
        rule = {"regex_pattern": ".*lora_B.*", "lr_scale": args.number("loraplus_lr_ratio")}
        block["part_optimizers"] = Given(rule, args.at("loraplus_lr_ratio"))
        message = "LoRA+ is carried over for `lora_B`, but not for embeddings, biases or norms"
        args.warn("loraplus_lr_ratio", message, "if those train too, add a rule for them")
    if args.is_on("pure_bf16"):  # LLaMA-Factory's, which otherwise trains in fp32
        block["half_precision"] = Given("NATIVE", args.at("pure_bf16"))
    if is_axolotl and "batch_size" in args and "gradient_accumulation_steps" not in args:
        _warn_of_batch_size(args, "batch_size")
    epochs = "num_epochs" if is_axolotl else "num_train_epochs"
    return {"dense_optimizer": block} | _run(args, steps, epochs)


def _factory_v1(args: Keys, steps: int | None) -> Fields:
    """LLaMA-Factory's newer trainer is its own: torch's AdamW as it comes, at a constant rate."""
    adamw = {"lr": args.number("learning_rate", 1e-4), "weight_decay": 0.01}
    if "global_batch_size" in args:
        _warn_of_batch_size(args, "global_batch_size")
    config: Fields = {"dense_optimizer": {"adamw_optimizer": adamw}, "on_nonfinite": "SKIP"}
    return config | _run(args, steps, "num_train_epochs")


def _warn_of_batch_size(args: Keys, name: str) -> None:
    message = f"the accumulation that `{name}` implies is left out, since it depends on the ranks"
    args.warn(name, message, "set `gradient_accumulation_steps` in the result")


def _run(args: Keys, steps: int | None, epochs_key: str) -> Fields:
    run: Fields = {}
    window = args.count("gradient_accumulation_steps", 1)
    if window.value not in (0, 1):
        # Trainer updates from what is left at the end of each epoch.
        run |= {"gradient_accumulation_steps": window, "partial_window": "FLUSH"}
    if steps:
        run["num_steps"] = Given(steps * max(window.value, 1), args.at("max_steps"))
    epochs = args.number(epochs_key, 0.0)
    is_whole = epochs.value >= 1 and epochs.value.is_integer() and not (steps or 0) % epochs.value
    if is_whole and args.count("max_steps", -1).value <= 0:  # which would overrule them
        run["num_epochs"] = epochs
    return run
