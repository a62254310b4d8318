"""Trainer's `optim` and the arguments that go with it."""

from __future__ import annotations

from tzopt.convert.keys import Fields, Given, Keys
from tzopt.literals import write_params

_ADAMWS = (
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused"),
    *("adamw_apex_fused", "paged_adamw_32bit"),
)
# The quantized ones: each one's library and class, and what else Trainer passes to that.
_PLUGINS = {
    "adamw_8bit": ("bitsandbytes", "AdamW", {"optim_bits": 8}),
    "adamw_bnb_8bit": ("bitsandbytes", "AdamW", {"optim_bits": 8}),
    "paged_adamw_8bit": ("bitsandbytes", "AdamW", {"optim_bits": 8, "is_paged": True}),
    "adamw_torch_8bit": ("torchao", "AdamW8bit", {"block_size": 256}),
    "adamw_torch_4bit": ("torchao", "AdamW4bit", {"block_size": 256}),
}
_LIONS = ("lion_32bit", "paged_lion_32bit")
_NAMES = (*_ADAMWS, *_PLUGINS, *_LIONS, "adafactor", "sgd", "adagrad", "rmsprop")


def optimizer_of(args: Keys, key: str, lr: Given, decay: Given) -> Fields:
    if key == "optim" and args.is_on("adafactor"):  # transformers 4's, which overrules `optim`
        key = optim = "adafactor"
    else:
        optim = args.choice(key, "adamw_torch", _NAMES).value
    name, fields = _settings(optim, args, extra := args.pairs("optim_args"))
    extra.refuse_unread()
    if optim in _PLUGINS:
        library, cls, options = _PLUGINS[optim]
        beta1, beta2, eps = (given.value for given in fields.values())
        params = {"betas": (beta1, beta2), "eps": eps, **options, "weight_decay": decay.value}
        name, fields = "custom", {"library": library, "type": cls, "params": write_params(params)}
        if library == "bitsandbytes":
            message = "Trainer keeps the state of embeddings in 32 bits, and this has it in 8"
            args.warn(key, message, "give them a rule with `adamw_optimizer`, if they train")
    else:
        fields["weight_decay"] = decay
        if optim.startswith("paged_"):
            message = f"`{optim}` becomes `{name}_optimizer`, whose state is not paged to the CPU"
            help = "if memory runs out, use a `custom_optimizer` from bitsandbytes"
            args.warn(key, message, help)
    block: Fields = {f"{name}_optimizer": Given({"lr": lr} | fields, args.at(key))}
    return block | ({"no_decay": {"like_trainer": True}} if decay.value else {})


def _settings(optim: str, args: Keys, extra: Keys) -> tuple[str, Fields]:
    """Our name for it, and its fields. `extra` is `optim_args`."""
    if optim == "adafactor":
        return optim, {"scale_parameter": False, "relative_step": False}
    if optim == "sgd":
        return optim, extra.fields(momentum=0.0, dampening=0.0, nesterov=False)
    if optim == "adagrad":
        return optim, extra.fields(eps=1e-10)
    if optim == "rmsprop":
        return optim, extra.fields(alpha=0.99, eps=1e-8, momentum=0.0, centered=False)
    betas = {"beta1": args.number("adam_beta1", 0.9), "beta2": args.number("adam_beta2", 0.999)}
    if optim in _LIONS:
        return "lion", betas
    return "adamw", betas | {"eps": args.number("adam_epsilon", 1e-8)}
