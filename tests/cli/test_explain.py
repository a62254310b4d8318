"""`tzopt explain`, and what all the commands have in common."""

import json
import math
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dense import BUILT_IN, optimizer_text
from optional import need_torchrec
from torch import nn

import tzopt
from tzopt.catalog.sparse import SPARSE as SPARSE_SPECS
from tzopt.cli import main

ADAM = "dense_optimizer { adam_optimizer { lr: 0.1 } }"
SGD_TABLES = "sparse_optimizer { sgd_optimizer { lr: 0.1 } }"


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 6, sparse=True)
        self.body = nn.Linear(6, 6)
        self.head = nn.Linear(6, 6)
        self.head.weight = self.body.weight
        self.cube = nn.Parameter(torch.ones(2, 3, 4, dtype=torch.bfloat16))
        self.fixed = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self):
        return self.head(self.body(self.table(torch.tensor([1, 2])))).sum() + self.cube.sum()


def huge():
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    print("a model may talk")
    tables = [
        EmbeddingBagConfig(name=name, num_embeddings=10**10, embedding_dim=64, feature_names=[name])
        for name in ("user", "item")
    ]
    collection = EmbeddingBagCollection(tables, device=torch.device("cpu"))
    layers = nn.Sequential(*(nn.Linear(10**6, 10**6, device="cuda") for _ in range(4)))
    return nn.ModuleDict({"tables": collection, "layers": layers}).to("cuda")


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig())


def imports_late():
    import reads_a_tensor

    return nn.Linear(reads_a_tensor.WIDTH, 1, bias=False)


def raises():
    raise KeyError("hidden_size")


def exits():
    sys.exit(3)


def returns_a_list():
    return [Small()]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.fixture
def explain(capsys):
    """Standard output, or after a failure standard error."""

    def run(config, *arguments, model=None, status=0):
        Path("a.config").write_text(config)
        arguments += ("--model", f"{__name__}:{model}") if model else ()
        assert main(["explain", "a.config", *arguments]) == status
        return capsys.readouterr()[status]

    return run


@pytest.fixture
def facts(explain):
    return lambda *args, **kwargs: json.loads(explain(*args, "--format", "json", **kwargs))


def rates(rule):
    return rule["first_lr"], rule["peak_lr"], rule["last_lr"]


DENSE = [optimizer_text(name, "lr: 0.1") for name in BUILT_IN] + [
    "sgd_optimizer { lr: 0.1 momentum: 0 }",
    "adam_optimizer { lr: 0.1 amsgrad: true }",
    "adafactor_optimizer { lr: 0.1 beta1: 0.9 }",
    "custom_optimizer { lr: 0.1 type: 'NAdam' }",
]


@pytest.mark.parametrize(
    "config",
    [f"dense_optimizer {{ {optimizer} }} {SGD_TABLES}" for optimizer in DENSE]
    + [f"sparse_optimizer {{ {name}_optimizer {{ lr: 0.1 }} }} {ADAM}" for name in SPARSE_SPECS],
)
def test_state_bytes_are_those_of_the_real_optimizer(config, facts):
    model = Small()
    optimizer = tzopt.build(tzopt.loads(config), model)
    model().backward()
    optimizer.step()
    state = optimizer.state_dict()["state"]
    real = {
        name: sum(
            value.nbytes
            for key, value in state.get(name, {}).items()
            if torch.is_tensor(value) and key != "started"
        )
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    plan = facts(config, model="Small")
    assert {p["name"]: p["state_bytes"] for r in plan["rules"] for p in r["parameters"]} == real
    assert plan["state_bytes"] == sum(real.values())


def test_a_model_of_terabytes_takes_no_memory(facts, explain):
    need_torchrec()
    config = f"sparse_optimizer {{ adam_optimizer {{ lr: 0.1 }} }} {ADAM}"
    sparse, dense = facts(config, "--device", "cuda", model="huge")["rules"]
    assert (sparse["weights"], sparse["state_bytes"]) == (2 * 64 * 10**10, 2 * 64 * 10**10 * 8)
    assert dense["weights"] == 4 * (10**12 + 10**6)
    assert [way["update"] for way in sparse["table_updates"]] == ["IN_BACKWARD"]
    assert "layers.*.weight 4 x [1000000, 1000000]" in explain(config, model="huge")
    why = explain(config, "--why", "item", model="huge")
    assert "tables.embedding_bags.item.weight" in why
    assert "AT_STEP: TorchRec has no fused adam on cpu" in why


def test_a_transformers_model(facts):
    assert facts(ADAM, model="llama")["weights"] == 6_738_415_616  # LLaMA 7B


def test_what_a_factory_imports_is_not_on_the_meta_device(facts):
    Path("reads_a_tensor.py").write_text("import torch\nWIDTH = torch.ones(5).int().sum().item()")
    assert facts(ADAM, model="imports_late")["weights"] == 5


def test_first_peak_and_last_rate(facts):
    schedule = "linear_decay_learning_rate { warmup_size: 7 warmup_learning_rate: 0.01 }"
    rules = (
        "part_optimizers { module: 'a' lr_scale: 2 } part_optimizers { module: 'b' frozen: true }"
    )
    config = f"dense_optimizer {{ adam_optimizer {{ lr: 0.1 }} {schedule} {rules} }}"
    doubled, frozen, rest = facts(config, "--steps", "1000007")["rules"]
    assert rates(rest) == pytest.approx((0.01, 0.1, 0.1 / 10**6))
    assert rates(doubled) == pytest.approx((0.02, 0.2, 0.2 / 10**6))
    assert frozen["frozen"] and frozen["optimizer"] is None


def test_a_peak_that_no_setting_names_is_found(facts):
    config = "dense_optimizer { adafactor_optimizer { relative_step: true warmup_init: true } }"
    (rule,) = facts(config, "--steps", "1e9")["rules"]
    assert rates(rule) == pytest.approx((1e-6, 0.01, 1 / math.sqrt(1e9)), rel=1e-9)


@pytest.mark.parametrize(("by_epoch", "option"), [("false", "--steps"), ("true", "--epochs")])
def test_an_unknown_length_leaves_open_only_what_depends_on_it(by_epoch, option, explain, facts):
    schedule = f"cosine_annealing_learning_rate {{ warmup_size: 5 by_epoch: {by_epoch} }}"
    config = f"dense_optimizer {{ adam_optimizer {{ lr: 0.1 }} {schedule} }} {SGD_TABLES}"
    text = explain(config, model="Small")
    assert "(T_max ?, " in text and "for 5 " in text and f"pass `{option} N`" in text
    assert list(map(rates, facts(config)["rules"])) == [(0.1, 0.1, 0.1), (0, 0.1, None)]
    assert "?" not in explain(config, option, "50")


@pytest.mark.parametrize(
    ("unit", "option", "length"), [("STEPS", "--steps", 1000), ("TOKENS", "--tokens", 2**63 + 1)]
)
def test_it_counts_in_the_unit_of_the_schedules(unit, option, length, explain, facts):
    config = f"""schedule_unit: {unit} gradient_accumulation_steps: 4 dense_optimizer {{
        sgd_optimizer {{ lr: 1 }} linear_decay_learning_rate {{ warmup_ratio: 0.5 }} }}"""
    assert f"pass `{option} N`" in explain(config)
    assert f"on cpu, {length:,} {unit.lower()}" in explain(config, option, str(length))
    found = facts(config, option, str(length))
    assert (found[unit.lower()], found["rules"][0]["unit"] + "s") == (length, unit.lower())
    assert rates(found["rules"][0]) == pytest.approx((0, 1, 2 / length))


def test_the_rates_of_a_rule_that_starts_frozen_or_counts_in_two_units(explain, facts):
    config = """num_steps: 10 dense_optimizer { sgd_optimizer { lr: 1 }
        linear_decay_learning_rate {}
        part_optimizers { module: "a" frozen_updates: 4 }
        part_optimizers { module: "b"
            vary { setting: "lr_scale" by_epoch: true segments { to: 0.5 size: 1 } } } }"""
    frozen, scaled, _ = facts(config)["rules"]
    assert rates(frozen) == pytest.approx((0, 0.6, 0.1)) and rates(scaled) == (None, None, None)
    assert "pass `--epochs N`" in explain(config)
    assert rates(facts(config, "--epochs", "2")["rules"][1]) == pytest.approx((1, 1, 0.05))


def test_how_tables_update_without_a_model(explain):
    config = "sparse_optimizer { adam_optimizer { lr: 0.1 } }"
    assert "AT_STEP: TorchRec has no fused adam on cpu" in explain(config)
    assert "IN_BACKWARD: the fused kernel" in explain(config, "--device", "cuda")
    forced = explain(config, "--set", "sparse_optimizer.update=IN_BACKWARD", status=1)
    assert "pass `--device cuda`" in forced


def test_why_takes_any_name_and_suggests_near_ones(explain):
    rule = "no_decay { } part_optimizers { module: 'head' weight_decay: 0.1 }"
    config = f"dense_optimizer {{ adamw_optimizer {{ lr: 0.1 }} {rule} }} {SGD_TABLES}"

    def why(name, status=0):
        return explain(config, "--why", name, model="Small", status=status)

    assert why("head.weight") == why("body.weight")
    assert "selects `head.weight`, to which it is tied" in why("body.weight")
    assert "`no_decay` exempts it" in why("head.bias")
    assert why("table") == why("table.weight") and "it is not sharded" in why("table")
    assert "requires_grad=False" in why("fixed")
    assert "nearest names are `head.weight`" in why("haed.weight", status=1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("raises", "fails: KeyError: 'hidden_size' (at test_explain.py:"),
        ("exits", "fails: SystemExit: 3"),
        ("returns_a_list", "returned a list: it must return a torch.nn.Module"),
        ("smal", "the nearest are `Small`"),
        ("ADAM", "is a str: name a function or class"),
    ],
)
def test_a_bad_model_gets_one_line(model, message, explain):
    (line,) = explain(ADAM, model=model, status=1).splitlines()
    assert message in line


def test_a_model_that_the_config_does_not_fit_gets_a_diagnostic(explain):
    assert "error[untrained]: nothing trains the tables `table`" in explain(
        ADAM, model="Small", status=1
    )


def test_it_prints_what_the_plan_prints(explain):
    config = f"num_steps: 9 gradient_accumulation_steps: 3 {SGD_TABLES}"
    config += f" {ADAM[:-1]} ema {{ decay: 0.5 }} half_precision: MASTER_WEIGHTS }}"
    printed = str(tzopt.build(tzopt.loads(config), Small()).plan)
    assert explain(config, model="Small") == printed.replace("Plan", "a.config on cpu", 1) + "\n"


def test_the_peak_of_a_warmup_of_unknown_length(facts):
    (rule,) = facts(f"{ADAM[:-1]} inverse_sqrt_learning_rate {{ warmup_ratio: 0.1 }} }}")["rules"]
    assert rates(rule) == (0, 0.1, None) and "for ? updates" in rule["schedule"]


@pytest.mark.parametrize("wrong", ["--why=a", "--model=model.py", "--steps=0", "--steps=nan"])
def test_wrong_use(wrong, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "a.config", wrong])
    assert wrong.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_models_warnings_are_plain(capsys):
    rule = "part_optimizers { module: 'haed' lr: 1 } half_precision: NATIVE"
    Path("a.config").write_text(ADAM.replace("} }", f"}} {rule} }}") + SGD_TABLES)
    assert main(["explain", "a.config", "--model", f"{__name__}:Small"]) == 0
    assert capsys.readouterr().err.startswith("a.config:1:72: warning[no-match]: `haed` in rule")


def test_a_configs_text_stays_text_and_whole_in_a_pipe(explain):
    pattern = "[/bold]:smile:" + "long" * 60
    rule = f"part_optimizers {{ regex_pattern: '{pattern}\\033c' lr: 1 }}"
    text = explain(ADAM.replace("} }", f"}} {rule} }}"))
    assert text.count(f"dense/{pattern}\\x1bc") == 2 and "\x1b" not in text


def test_any_literal_of_a_plugin_is_valid_json(facts):
    custom = """custom_optimizer { type: "Adamax" lr: 1 params: "a={1}, b=1e999, c=(1, None)" }"""
    (rule,) = facts(f"dense_optimizer {{ {custom} }}")["rules"]
    assert rule["settings"] == {"a": "{1}", "b": "inf", "c": [1, None]}


@pytest.mark.parametrize("command", ["explain", "plot"])
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_no_color(command, no_color, monkeypatch):
    Path("a.config").write_text(ADAM)
    for name, value in {"NO_COLOR": no_color, "TERM": "xterm", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    reader, writer = pty.openpty()
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        assert main([command, "a.config"]) == 0
        os.write(writer, b"\0")
        shown = b""
        while not shown.endswith(b"\0"):
            shown += screen.read(4096)
    assert b"dense" in shown and (b"\x1b[" in shown) == (not no_color)


@pytest.mark.parametrize("command", ["check", "explain", "plot", "show", "list", "doctor"])
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  tzopt {command}" in capsys.readouterr().out


def test_libraries_are_imported_only_where_they_are_used():
    Path("a.config").write_text(
        f"dense_optimizer {{ custom_optimizer {{ type: 'Adamax' lr: 1 }} }} {SGD_TABLES}"
    )
    script = """if True:
        import sys
        from tzopt.cli import main
        for line in ("check a.config", "show a.config", "list", "list Adamax", "explain a.config",
                     "plot a.config -o a.csv", "plot a.config"):
            assert main(line.split()) == 0
            heavy = sys.modules.keys() & {"torch", "rich", "plotext", "matplotlib"}
            print(*sorted(heavy), file=sys.stderr)
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stderr.splitlines() == ["", "", "", "", "", "", "plotext"]  # a pipe needs no rich
