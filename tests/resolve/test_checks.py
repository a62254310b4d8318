"""One mistake a case. `^` marks where its diagnostic must point."""

from pathlib import Path

import pytest

import tzopt
from tzopt.diagnostics import Source, codes
from tzopt.resolve.read import read

ADAM = "adam_optimizer { lr: 0.1 }"


def dense(inside, rest=""):
    return f"dense_optimizer {{ {inside} }} {rest}"


def sparse(inside, rest=""):
    return f"sparse_optimizer {{ {inside} }} {rest}"


def schedule(name, fields, rest=""):
    mark = "^" if name.startswith("^") else ""
    return dense(f"{ADAM} {mark}{name.lstrip('^')}_learning_rate {{ {fields} }}", rest)


def rules(*bodies, block=ADAM):
    return dense(block + "".join(f" part_optimizers {{ {body} }}" for body in bodies))


def vary(fields, mark=""):
    return dense(f"{ADAM} {mark}vary {{ setting: {fields} }}")


RUN = "num_steps: 100"
TOKENS = "schedule_unit: TOKENS num_tokens: 2000000000000"
MANUAL = "manual_step_learning_rate { schedule_sizes: 10 learning_rates: 0.01 }"
MISTAKES = [
    ("unknown-field", dense("adam_optimizer { lr: 1 ^wieght_decay: 1 }"), "`weight_decay`?"),
    ("unknown-field", dense("adam_optimizer { ^learning_rate: 1 }"), "called `lr`"),
    ("unknown-field", dense("^rowwise_adagrad_optimizer { lr: 1 }"), "that is a sparse optimizer"),
    ("unknown-field", sparse("^adamw_optimizer { lr: 1 }"), "that is a dense optimizer"),
    ("unknown-field", dense("^shampoo_optimizer { lr: 1 }"), "`adafactor_optimizer`, `custom_opt"),
    ("unknown-field", dense("^adamw { lr: 1 }"), "`adamw_optimizer`?"),
    ("unknown-field", schedule("^cosine", ""), "`cosine_annealing_learning_rate`?"),
    ("unknown-field", schedule("^triangular", ""), "`joined_learning_rate`"),
    ("unknown-field", schedule("^one_cycle", ""), "segmented_learning_rate { start_factor"),
    ("unknown-field", schedule("^reduce_on_plateau", ""), "plateau_learning_rate {"),
    ("unknown-field", schedule("cosine_annealing", "^min_lr_ratio: 0.1"), "to_factor: 0.1"),
    ("unknown-field", schedule("linear_decay", "^decay_ratio: 0.1"), "ratio: 0.2"),
    ("conflict", schedule("segmented", "segments { to: 0 to_factor: ^0 }"), "keep one"),
    ("conflict", schedule("segmented", "segments { to: 1 } ^segments { to: 0 }"), "only one"),
    ("conflict", schedule("segmented", "segments { to: ^0 shape: EXPONENTIAL }"), "side of 0"),
    ("out-of-range", schedule("segmented", "segments { to: ^-1 }"), "at least 0"),
    ("no-effect", schedule("segmented", "start_factor: 0.5 segments { shape: ^SQRT }"), "holds"),
    ("run-length", schedule("segmented", "^segments { to: 0 size: 500 }", RUN), "too long"),
    ("run-length", schedule("segmented", "^segments { to: 0 size: 50 }", RUN), "nothing trains"),
    ("out-of-range", vary('"beta1" segments { to_factor: ^2 }'), "`beta1` to 1.8"),
    ("bad-value", vary('^"beta" segments { to: 0 }'), "did you mean `beta"),
    ("bad-value", vary('^"lr" segments { to: 0 }'), "segmented_learning_rate"),
    ("no-effect", vary('"weight_decay" segments { to_factor: 2 }', "^"), "never leaves"),
    ("no-effect", dense(f"{ADAM} first_step: ^1"), "without a schedule"),
    ("no-effect", dense(f"{ADAM} ema {{ ramp_power: ^1 }}"), "POWER"),
    ("missing", dense(f"{ADAM} ema {{ ramp: ^EXPONENTIAL }}"), "ramp_size"),
    ("conflict", dense("adam_optimizer { lr: 1 eps_style: TENSORFLOW fused: ^true }"), "TORCH"),
    ("no-effect", dense("lars_optimizer { lr: 1 eta: ^0.1 }"), "trust ratio"),
    ("conflict", rules("min_ndim: 2 max_ndim: ^1 lr: 1"), "swap"),
    ("conflict", rules("min_ndim: 2 clamp { min: 1 max: ^0 }"), "swap"),
    ("bad-value", rules('module_type: ^"nn.Linear" lr: 1'), "without its package"),
    ("bad-value", dense(ADAM, 'allow: ^"conflict"'), "cannot be allowed"),
    ("unknown-field", dense(f"{ADAM} ^part_optimizer {{}}"), "`part_optimizers`?"),
    ("unknown-field", dense(f"{ADAM} ^weight_decay: 1"), "belongs inside"),
    ("unknown-field", dense(ADAM, "^constant_learning_rate {}"), "belongs inside"),
    ("unknown-field", dense(ADAM, "^num_step: 5"), "`num_steps`?"),
    ("no-effect", sparse("partial_rowwise_lamb_optimizer { lr: 1 eps: ^1e-3 }"), "cancels"),
    ("unknown-setting", dense(ADAM, "^batch_size: 5"), "does not read"),
    ("duplicate", dense("adam_optimizer { lr: 1 ^lr: 2 }"), "twice"),
    ("duplicate", dense(f"{ADAM} ^sgd_optimizer {{ lr: 1 }}"), "beside `adam_optimizer`"),
    ("bad-value", dense("adam_optimizer { ^lr: [1, 2] }"), "not a list"),
    ("bad-value", dense("adam_optimizer: ^1"), "takes a block"),
    ("bad-value", schedule("constant", "warmup_size: ^0.1"), "`warmup_ratio: 0.1`"),
    ("bad-value", sparse(f"{ADAM} update: ^at_step"), "write `AT_STEP`"),
    ("bad-value", rules('module: ^"enc.*" lr: 1'), "`regex_pattern`"),
    ("bad-value", rules("regex_pattern: ^head.* lr: 1"), "not `head.*`"),
    ("bad-value", dense("adam_optimizer { lr: ^1/3 }"), "nothing in a config is evaluated"),
    ("unknown-field", sparse(f"{ADAM} ^part_optimizers {{}}"), "`table_optimizers`"),
    ("unknown-field", schedule("constant", "^lr: 1"), "belongs in the optimizer"),
    ("out-of-range", dense("adam_optimizer { lr: 1 beta1: ^1 }"), "at least 0 and below 1"),
    ("out-of-range", dense("adam_optimizer { lr: ^inf }"), "finite"),
    ("out-of-range", dense(f"{ADAM} ema {{ decay: ^nan }}"), "finite"),
    ("out-of-range", dense(ADAM, "num_steps: ^4294967296"), "at most"),
    ("out-of-range", dense(ADAM, "grad_scaler { growth_factor: ^1 }"), "above 1"),
    ("missing", "^num_steps: 3", "neither"),
    ("missing", "^" + dense("constant_learning_rate {}"), "names no optimizer"),
    ("missing", schedule("^exponential_decay", ""), "`decay_size`"),
    ("missing", schedule("^inverse_sqrt", ""), "warmup"),
    ("missing", schedule("^piecewise_constant", "boundaries: 1"), "`factors`"),
    ("missing", schedule("joined", "^phases {} phases {}"), "`size`"),
    ("conflict", schedule("joined", "phases { size: ^5 }"), "last phase"),
    ("conflict", schedule("joined", "phases { constant_learning_rate { by_epoch: ^t } }"), "there"),
    ("conflict", schedule("constant", "warmup_size: 1 warmup_ratio: ^0.1"), "keep one"),
    ("conflict", dense("sgd_optimizer { lr: 1 nesterov: t dampening: ^0.1 }"), "excludes"),
    ("conflict", dense("adafactor_optimizer { lr: ^1 relative_step: t }"), "`lr` would"),
    ("conflict", dense("adafactor_optimizer { lr: 1 warmup_init: ^t }"), "`relative_step"),
    (
        "conflict",
        dense("adafactor_optimizer { relative_step: t } ^linear_decay_learning_rate {}"),
        "would be ignored",
    ),
    ("conflict", rules('module: "a" frozen: t lr: ^1'), "`frozen`"),
    ("conflict", rules(f'module: "a" {ADAM} lr: ^1'), "move it"),
    ("conflict", rules('regex_pattern: "a" module: ^"a" lr: 1'), "both"),
    (
        "conflict",
        sparse('sgd_optimizer { lr: 1 } table_optimizers { table: "a" weight_decay: ^1 }'),
        "has no `weight_decay`",
    ),
    ("conflict", sparse(f"{ADAM} update: ^IN_BACKWARD", "grad_scaler {}"), "scaled"),
    ("conflict", dense('custom_optimizer { type: "SGD" lr: 1 params: ^"lr=2" }'), "beside"),
    ("bad-list", schedule("piecewise_constant", "boundaries: [5, ^5] factors: [1, 1]"), "rise"),
    ("bad-list", schedule("piecewise_constant", "boundaries: 5 learning_rates: ^0.1"), "give 2"),
    ("syntax", schedule("piecewise_constant", "boundaries: [^1,000] factors: 1"), "comma"),
    ("bad-regex", rules('regex_pattern: ^"*.bias" lr: 1'), "`.*.bias`"),
    ("bad-regex", rules('regex_pattern: ^"a{99999999999}" lr: 1'), "not valid"),
    ("bad-params", dense('custom_optimizer { type: "SGD" lr: 1 params: ^"a=open(1)" }'), "literal"),
    ("bad-params", dense('custom_optimizer { type: "SGD" lr: 1 params: ^"a=1)(b=2" }'), "name="),
    ("unseen-plugin", dense('custom_optimizer { type: ^"Adamx" lr: 1 }'), "`Adamax`"),
    ("unseen-plugin", dense('custom_optimizer { type: ^"os.system" lr: 1 }'), "import path"),
    ("default-lr", dense("^adam_optimizer {}"), "0.002"),
    ("unlikely-value", dense("adam_optimizer { lr: ^1e3 }"), "`1e-3`"),
    ("unlikely-value", schedule("exponential_decay", "decay_size: 1 decay_factor: ^2"), "above 1"),
    ("no-effect", schedule("constant", "warmup_learning_rate: ^0.01"), "without a warmup"),
    ("no-effect", dense(f"{ADAM} ema {{ decay: ^1 }}"), "never moves"),
    (
        "no-effect",
        dense('custom_optimizer { type: "Rprop" lr: 1 } ^linear_decay_learning_rate {}'),
        "only at the first update",
    ),
    ("no-effect", dense(f"{ADAM} ^no_decay {{}}"), "`weight_decay` is 0"),
    (
        "conflict",
        dense(
            "adamw_optimizer { lr: 1e-3 weight_decay: 0.1 } "
            'no_decay { regex_pattern: ^"a" like_trainer: true }'
        ),
        "both replace",
    ),
    ("no-effect", dense(f"{ADAM} strict_matching: ^t"), "without rules"),
    ("no-effect", dense(f'{ADAM} ^part_optimizers {{ module: "a" }}'), "changes nothing"),
    ("no-effect", sparse("rowwise_adagrad_optimizer { lr: 1 weight_decay: ^1 }"), "NONE"),
    ("no-effect", sparse(ADAM, '^grad_clipping { clipping_type: "norm" }'), "include_tables"),
    (
        "no-effect",
        dense(
            "adam_optimizer { lr: ^1 }"
            "piecewise_constant_learning_rate { boundaries: 1 learning_rates: [2, 3] }"
        ),
        "rates of its own",
    ),
    ("run-length", schedule("linear_decay", "warmup_size: ^100", RUN), "never ends"),
    ("run-length", schedule("cosine_annealing", "warmup_ratio: ^1"), "never ends"),
    (
        "no-effect",
        rules(
            f'module: "a" {ADAM} constant_learning_rate {{}}',
            block="^linear_decay_learning_rate {}",
        ),
        "no rule inherits it",
    ),
    ("run-length", schedule("linear_decay", "hold_size: ^100", RUN), "never begins"),
    ("run-length", schedule("cosine_annealing", "warmup_size: 10 T_max: ^100", RUN), "90 fits"),
    ("run-length", schedule("cosine_annealing", "T_max: ^50", RUN), "nothing trains"),
    ("run-length", schedule("piecewise_constant", "boundaries: ^100 factors: 1", RUN), "never"),
    (
        "run-length",
        schedule("constant", "warmup_size: ^30", f"{RUN} gradient_accumulation_steps: 4"),
        "25 updates",
    ),
    ("above-lr", schedule("cosine_annealing", "min_learning_rate: ^0.2"), "above `lr`"),
    ("above-lr", rules('module: "a" lr: ^1e-6', block=f"{ADAM} {MANUAL}"), "takes it to 0.01"),
    ("no-effect", schedule("linear_decay", "by_epoch: true warmup_size: ^1"), "a whole epoch"),
    ("unknown-field", dense(f"{ADAM} ^warmup_steps: 5"), "called `warmup_size`, inside"),
    ("unknown-field", dense(ADAM, "^grad_accum: 4"), "`gradient_accumulation_steps`"),
    ("hidden-rule", rules('module: "a" lr: 1', 'module: ^"a.b" lr: 2'), "narrower"),
    ("hidden-rule", rules('regex_pattern: "(a.*|b.*)" lr: 1', 'module: ^"b1" lr: 2'), "line 1"),
    ("hidden-rule", rules('regex_pattern: ".*" lr: 1', 'regex_pattern: ^"(x|y)+z" lr: 2'), "first"),
    ("octal", dense(ADAM, "num_steps: ^0100"), "is 64"),
    ("backspace", rules(r'regex_pattern: ^"\ba" lr: 1'), r"`\\b`"),
    ("wasted-state", dense("adafactor_optimizer { lr: 1 beta1: ^0 }"), "leave it out"),
    ("unlikely-value", schedule("cosine_annealing_warm_restarts", "T_0: ^5000", TOKENS), "tokens"),
    ("unlikely-value", schedule("segmented", "segments { to: 1 size: ^500 }", TOKENS), "tokens"),
    ("out-of-range", schedule("joined", "phases { size: ^5000000000 } phases {}"), "TOKENS"),
    ("run-length", schedule("cosine_annealing", "T_max: ^2000000000007", TOKENS), "2000000000000"),
    (
        "bad-value",
        schedule("constant", "warmup_size: 8000000000", TOKENS.replace("TOKENS", "^tokens")),
        "`TOKENS`",
    ),
    ("no-effect", dense(ADAM, "num_tokens: ^1000"), "`schedule_unit: TOKENS`"),
    (
        "unlikely-value",
        schedule("linear_decay", "warmup_size: ^2000")
        + " schedule_unit: TOKENS num_tokens: 1000000000000",
        "counts updates",
    ),
    (
        "changed-meaning",
        sparse(f"{ADAM} update: ^IN_BACKWARD", "gradient_accumulation_steps: 2"),
        "every micro-batch",
    ),
]
SOUND = [
    schedule("linear_decay", "by_epoch: true warmup_size: 1 warmup_learning_rate: 0"),
    rules('module: "a" lr: 0.05', 'module: "b" lr_scale: 1e-3', block=f"{ADAM} {MANUAL}"),
    schedule("cosine_annealing", "warmup_size: 10 T_max: 90", RUN),
    schedule("cosine_annealing", "T_max: 50 min_learning_rate: 0.01", RUN),
    schedule("linear_decay", "warmup_ratio: 0.1"),
    schedule("constant", "warmup_ratio: 1"),
    schedule("exponential_decay", "decay_size: 200 staircase: false", RUN),
    schedule("linear_decay", "", "gradient_accumulation_steps: 2"),
    dense(
        "adam_optimizer {} piecewise_constant_learning_rate { boundaries: 1 learning_rates: [0,1] }"
    ),
    dense("adam_optimizer { lr: 0 } constant_learning_rate {}"),
    dense("adafactor_optimizer { relative_step: true }"),
    dense(ADAM, 'grad_clipping { clipping_type: "NORM" norm_type: inf }'),
    dense(ADAM, 'grad_clipping { clipping_type: "none" } save_checkpoints_steps: 5'),
    rules('module: "a.b" lr: 1', 'module: "a" lr: 2', 'module: "ab" lr: 3'),
    rules('module: "a.b"', 'module: "a" frozen: true'),
    rules('regex_pattern: "a.*bias" lr: 1', 'regex_pattern: "a.*" lr: 2'),
    rules('regex_pattern: "(a*)*b" lr: 1', f'regex_pattern: "{"a" * 60}" lr: 2'),
    rules(f'module: "a" {ADAM}', block=""),
]


def found_in(text):
    return read(Source("test", text)).report.diagnostics


@pytest.mark.parametrize(
    ("code", "text", "words"), MISTAKES, ids=[f"{m[0]} {m[2]}" for m in MISTAKES]
)
def test_a_mistake_gets_one_diagnostic_at_its_place(code, text, words):
    (found,) = found_in(text.replace("^", ""))
    assert (found.code, found.column) == (code, text.index("^") + 1)
    assert words in f"{found.message} {found.help}"


@pytest.mark.parametrize("text", SOUND)
def test_a_sound_file_gets_none(text):
    assert found_in(text) == []


def test_every_mistake_is_reported_in_one_pass():
    text = """dense_optimizer {
      adam_optimizer { lr = 1e3
        beta1: 2
        epsilon: 1 }
      manual_step_learning_rate { schedule_sizes: [2, 1] learning_rates: [1, 1] }
    }"""
    assert [(d.line, d.code) for d in found_in(text)] == [
        (2, "syntax"),
        (2, "unlikely-value"),
        (3, "out-of-range"),
        (4, "unknown-field"),
        (5, "bad-list"),
    ]


def test_load_warns_with_the_place_and_build_does_not_say_it_again():
    import torch

    with pytest.warns(tzopt.ConfigWarning, match="<string>:1:.*`lr` is 10000") as caught:
        config = tzopt.loads(dense("adam_optimizer { lr: 1e4 }"))
        tzopt.build(config, torch.nn.Linear(1, 1))
    assert [w.filename for w in caught if w.category is tzopt.ConfigWarning] == [__file__]


def test_every_code_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/reference/diagnostics.md").read_text()
    listed = [line.split("`")[1] for line in page.splitlines() if line.startswith("| `")]
    assert listed == [*codes.ERRORS, *codes.LIFTABLE, *codes.WARNINGS]
