"""The `optimizer_config` of EasyRec, TorchEasyRec's forerunner on TensorFlow."""

from __future__ import annotations

from tzopt.convert.easyrec_schedules import schedule_of
from tzopt.convert.keys import Fields, Given, Keys
from tzopt.convert.left_out import report_left_out

_MULTIPLIER = "embedding_learning_rate_multiplier"
_ADAMS = ("adam_optimizer", "lazy_adam_optimizer", "adam_async_optimizer")
_ADAMWS = ("adamw_optimizer", "adam_asyncw_optimizer")
_MOMENTUMS = ("momentum_optimizer", "momentumw_optimizer")
_OPTIMIZERS = (
    *_ADAMS,
    *_ADAMWS,
    *_MOMENTUMS,
    "adagrad_optimizer",
    "ftrl_optimizer",
    "rms_prop_optimizer",
)


def convert(pipeline: Keys, steps: int | None) -> Fields:
    train = pipeline.block("train_config") if "train_config" in pipeline else pipeline
    optimizers = list(train.blocks("optimizer_config"))
    if not optimizers:
        help = "a TorchEasyRec pipeline needs no converting: give it to `tzopt check`"
        train.refuse("", "there is no `optimizer_config`", help)
    _refuse_by_variable_name(pipeline, train, len(optimizers))
    first, last = optimizers[0], optimizers[-1]  # of two, the first is for the tables
    config: Fields = {"sparse_optimizer": _block(first, True)}
    config["dense_optimizer"] = _block(last, False) | _averages(last)
    if first is not last and _averages(first):
        help = "remove it: `ema` is for dense weights"
        first.refuse("use_moving_average", "tables cannot be averaged", help)
    first.refuse_unread()
    last.refuse_unread()
    if (max_norm := train.number("gradient_clipping_by_norm", 0.0)).value > 0:
        clipping = {"clipping_type": "norm", "max_gradient": max_norm, "include_tables": True}
        config["grad_clipping"] = clipping
    own_steps = train.count("num_steps", 0).value
    if steps := steps or own_steps:
        config["num_steps"] = Given(steps, train.at("num_steps"))
    report_left_out(train)
    return config


def _refuse_by_variable_name(pipeline: Keys, train: Keys, optimizers: int) -> None:
    """TensorFlow's names for the weights say nothing of a torch model's."""
    if "freeze_gradient" in train:
        help = "remove it, and add a rule with `frozen: true` to the result"
        train.refuse("freeze_gradient", "`freeze_gradient` names TensorFlow's variables", help)
    is_wide = pipeline.block("model_config").text("model_class", "").value == "WideAndDeep"
    if optimizers > (1 if is_wide else 2):
        message = "these optimizers are split between the wide and the deep part of the model"
        help = "convert each by itself, and move the wide one into `table_optimizers`"
        train.refuse("optimizer_config", message, help)


def _block(config: Keys, is_sparse: bool) -> Fields:
    name = config.one_of(_OPTIMIZERS, "optimizer")
    keys = config.block(name)
    lr, schedule = schedule_of(keys.block("learning_rate"))
    if name in _ADAMS:
        ours, fields = "adam", _adam(name, keys, is_sparse)
    elif name in _ADAMWS:
        ours, fields = "adam" if is_sparse else "adamw", _adam(name, keys, is_sparse)
        fields["weight_decay"] = _decoupled_decay(keys, lr.value, is_scheduled=bool(schedule))
    elif name in _MOMENTUMS:
        ours, fields = "sgd", _momentum(name, keys, is_sparse)
    elif name == "adagrad_optimizer":
        ours, fields = "adagrad", keys.fields(initial_accumulator_value=0.1) | {"eps": 0}
    elif name == "ftrl_optimizer":
        ours, fields = "ftrl", _ftrl(keys)
    else:
        message = (
            "TensorFlow's RMSProp starts its mean square at 1 and has `epsilon` under the root"
        )
        keys.refuse("", message, "write `rmsprop_optimizer` yourself, and tune it again")
    keys.refuse_unread()
    if is_sparse and config.number(_MULTIPLIER, 1.0).value != 1:
        _multiply_gradients(config, ours, fields)
    return {f"{ours}_optimizer": Given({"lr": lr} | fields, keys.span)} | schedule


def _multiply_gradients(config: Keys, optimizer: str, fields: Fields) -> None:
    """Despite its name, that is what the setting does, and adaptive optimizers nearly undo it."""
    factor = config.number(_MULTIPLIER).value
    if optimizer not in ("adam", "adagrad") or factor < 1e-9:
        help = "remove it, and change the rate of the result's `sparse_optimizer`"
        config.refuse(_MULTIPLIER, f"`{_MULTIPLIER}` has no equal under this optimizer", help)
    field, power = ("eps", 1) if optimizer == "adam" else ("initial_accumulator_value", 2)
    fields[field] = fields[field].value / factor**power
    message = f"`{_MULTIPLIER}` multiplies gradients, which here only changes the tables' `{field}`"
    config.warn(_MULTIPLIER, message, "if you meant a higher rate, set the tables' `lr`")


def _averages(config: Keys) -> Fields:
    decay = config.number("moving_average_decay", 0.9999)
    if not config.flag("use_moving_average", False).value:
        return {}
    message = "`ema` averages the dense weights, and TensorFlow the tables too"
    config.warn("use_moving_average", message, "expect the evaluation to differ a little")
    # TensorFlow averages only the variables that it trains.
    return {"ema": {"decay": decay, "buffers": False, "start": "INITIAL_WEIGHTS"}}


def _adam(name: str, keys: Keys, is_sparse: bool) -> Fields:
    fields = keys.fields(beta1=0.9, beta2=0.999) | {"eps": Given(1e-8, keys.span)}
    if not is_sparse:
        return fields | {"eps_style": "TENSORFLOW"}
    message = "a table's `eps` is added after the bias correction, and TensorFlow's before"
    if name in ("adam_optimizer", "adamw_optimizer"):
        message = (
            "TensorFlow's Adam moves every row of a table at each step, and ours only the rows of "
            f"the batch; also, {message}"
        )
    keys.warn("", message, "expect rare rows to train a little differently")
    return fields


def _decoupled_decay(keys: Keys, lr: float, is_scheduled: bool) -> Given:
    """TensorFlow takes `weight_decay * w` off at each step, whatever the rate."""
    decay, span = keys.number("weight_decay", 1e-6)
    if decay and lr <= 1e-30:
        keys.refuse("weight_decay", "nothing decays at a rate of 0", "remove it")
    if decay and is_scheduled:
        message = "TensorFlow's weight decay stays the same, and ours follows the rate's schedule"
        keys.warn("weight_decay", message, "they agree at the full rate; `vary` can offset it")
    return Given(decay and decay / lr, span)


def _momentum(name: str, keys: Keys, is_sparse: bool) -> Fields:
    momentum = keys.number("momentum_optimizer_value", 0.9)
    if name == "momentumw_optimizer" and keys.number("weight_decay", 1e-6).value:
        message = "this weight decay passes by the momentum, and that of `sgd_optimizer` does not"
        keys.refuse("weight_decay", message, "set `weight_decay: 0`, and add ours to the result")
    if is_sparse and momentum.value:
        help = "put an `optimizer_config` for the tables before this one, such as Adagrad"
        keys.refuse("momentum_optimizer_value", "tables have no SGD with momentum", help)
    return {} if is_sparse else {"momentum": momentum}


def _ftrl(keys: Keys) -> Fields:
    if keys.number("l2_shrinkage_reg", 0.0).value:
        keys.refuse_key("l2_shrinkage_reg", "remove it, and add that penalty to the loss")
    l2, span = keys.number("l2_reg", 0.0)
    fields = keys.fields(learning_rate_power=-0.5, initial_accumulator_value=0.1, l1_reg=0.0)
    return fields | {"l2_reg": Given(2 * l2, span)}  # TensorFlow doubles it in the update
