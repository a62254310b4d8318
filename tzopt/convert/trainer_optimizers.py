"""Trainer's `optim` and the arguments that go with it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tzopt.convert.keys import Fields, Given, Keys
from tzopt.literals import write_params

_Optimizer = tuple[str, Fields]


def optimizer_of(args: Keys, key: str, lr: Given, decay: Given) -> Fields:
    if key == "optim" and args.is_on("adafactor"):  # transformers 4's, which overrules `optim`
        key, optim, convert = "adafactor", "adafactor", _OPTIMIZERS["adafactor"]
    else:
        optim, convert = (
            args.text(key, "").value,
            args.choice(key, "adamw_torch", _OPTIMIZERS).value,
        )
    name, fields = convert(args, extra := args.pairs("optim_args"))
    extra.refuse_unread()
    if optim.startswith("paged_") and name != "custom":
        message = f"`{optim}` becomes `{name}_optimizer`, whose state is not paged to the CPU"
        args.warn(key, message, "if memory runs out, use a `custom_optimizer` from bitsandbytes")
    if fields.get("library") == "bitsandbytes":
        message = "Trainer keeps the state of embeddings in 32 bits, and this has it in 8"
        args.warn(key, message, "give them a rule with `adamw_optimizer`, if they train")
    if name == "custom":
        fields["params"] = write_params(fields["params"] | {"weight_decay": decay.value})
    else:
        fields["weight_decay"] = decay
    block: Fields = {f"{name}_optimizer": Given({"lr": lr} | fields, args.at(key))}
    return block | ({"no_decay": {"like_trainer": True}} if decay.value else {})


def _betas(args: Keys) -> Fields:
    return {"beta1": args.number("adam_beta1", 0.9), "beta2": args.number("adam_beta2", 0.999)}


def _adamw(args: Keys, extra: Keys) -> _Optimizer:
    return "adamw", _betas(args) | {"eps": args.number("adam_epsilon", 1e-8)}


def _adamw_plugin(
    library: str, name: str, args: Keys, extra: Keys, **options: object
) -> _Optimizer:
    beta1, beta2, eps = (given.value for given in _adamw(args, extra)[1].values())
    params = {"betas": (beta1, beta2), "eps": eps, **options}
    return "custom", {"library": library, "type": name, "params": params}


def _lion(args: Keys, extra: Keys) -> _Optimizer:
    return "lion", _betas(args)


def _adafactor(args: Keys, extra: Keys) -> _Optimizer:
    return "adafactor", {"scale_parameter": False, "relative_step": False}


def _sgd(args: Keys, extra: Keys) -> _Optimizer:
    fields = {name: extra.number(name, 0.0) for name in ("momentum", "dampening")}
    return "sgd", fields | {"nesterov": extra.flag("nesterov", False)}


def _adagrad(args: Keys, extra: Keys) -> _Optimizer:
    return "adagrad", {"eps": extra.number("eps", 1e-10)}


def _rmsprop(args: Keys, extra: Keys) -> _Optimizer:
    defaults = {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0}
    fields = {name: extra.number(name, default) for name, default in defaults.items()}
    return "rmsprop", fields | {"centered": extra.flag("centered", False)}


_bitsandbytes = partial(_adamw_plugin, "bitsandbytes", "AdamW", optim_bits=8)
_OPTIMIZERS: dict[str, Callable[[Keys, Keys], _Optimizer]] = {
    "adamw_torch": _adamw,
    "adamw_torch_fused": _adamw,
    "adamw_torch_xla": _adamw,
    "adamw_torch_npu_fused": _adamw,
    "adamw_apex_fused": _adamw,
    "paged_adamw_32bit": _adamw,
    "adamw_8bit": _bitsandbytes,
    "adamw_bnb_8bit": _bitsandbytes,
    "paged_adamw_8bit": partial(_bitsandbytes, is_paged=True),
    "adamw_torch_8bit": partial(_adamw_plugin, "torchao", "AdamW8bit", block_size=256),
    "adamw_torch_4bit": partial(_adamw_plugin, "torchao", "AdamW4bit", block_size=256),
    "lion_32bit": _lion,
    "paged_lion_32bit": _lion,
    "adafactor": _adafactor,
    "sgd": _sgd,
    "adagrad": _adagrad,
    "rmsprop": _rmsprop,
}
