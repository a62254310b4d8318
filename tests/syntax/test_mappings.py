"""Dicts and OmegaConf nodes, as configs and as overrides."""

import ast

import pytest
import torch
from omegaconf import OmegaConf

import tzopt

TEXT = """num_steps: 50 dense_optimizer { adam_optimizer { lr: 1e-4 eps_style: TENSORFLOW }
  part_optimizers { module: ["a", "b"] frozen: true } }"""
YAML = """
num_steps: 50
num_epochs: null
dense_optimizer:
  adam_optimizer: {lr: 1e-4, eps_style: TENSORFLOW}
  part_optimizers:
    - {module: [a, b], frozen: yes}
"""
PLUGIN = 'dense_optimizer { custom_optimizer { type: "NAdam" lr: 0.1 params: "eps=1e-6" } }'


def mistake_in(*arguments):
    with pytest.raises(tzopt.ConfigError) as refusal:
        tzopt.loads(*arguments)
    (found,) = refusal.value.diagnostics
    return found.path, found.code


def test_a_mapping_reads_as_its_text_does():
    node = OmegaConf.create(YAML)
    assert tzopt.loads(node) == tzopt.loads(OmegaConf.to_container(node)) == tzopt.loads(TEXT)


def test_interpolations_are_resolved_and_a_missing_value_is_placed():
    node = OmegaConf.create({"lr": 0.1, "ours": {"dense_optimizer": {"sgd_optimizer": {}}}})
    node.ours.dense_optimizer.sgd_optimizer.lr = "${lr}"
    assert tzopt.loads(node.ours).dense_optimizer.sgd_optimizer.lr == 0.1
    node.ours.num_steps = "???"
    assert mistake_in(node.ours) == ("<num_steps>", "bad-value")


def test_mistakes_in_overrides_come_last_whatever_the_keys_are_called():
    mapping = {"dense_optimizer": {"adam_optimizer": {"lr": 0.1}}, "model_dir": 1, "seed": 1}
    with pytest.raises(tzopt.ConfigError) as refusal:
        tzopt.loads(mapping, {"num_steps": "many"})
    paths = [found.path for found in refusal.value.diagnostics]
    assert paths == ["<model_dir>", "<seed>", "<override num_steps>"]


def test_a_keys_path_is_its_place():
    block = {"adam_optimizer": {"lr": 0.1}, "part_optimizers": [{"module": ["a"], "lr": -1}]}
    place = "<dense_optimizer.part_optimizers[0].lr>"
    assert mistake_in({"dense_optimizer": block}) == (place, "out-of-range")
    assert mistake_in(TEXT, {"num_steps": "many"}) == ("<override num_steps>", "bad-value")


def test_a_dict_inside_itself_is_refused():
    endless = {}
    endless["dense_optimizer"] = endless
    assert mistake_in(endless)[1] == "too-large"


@pytest.mark.parametrize(
    "overrides",
    [
        {"dense_optimizer": {"adam_optimizer": {"lr": 0.5}}, "num_steps": None},
        {"dense_optimizer.adam_optimizer.lr": 0.5, "num_steps": None},
        OmegaConf.from_dotlist(["dense_optimizer.adam_optimizer.lr=0.5", "num_steps=null"]),
    ],
)
def test_overrides_merge(overrides):
    wanted = TEXT.replace("1e-4", "0.5").replace("num_steps: 50", "")
    assert tzopt.loads(TEXT, overrides) == tzopt.loads(wanted)


@pytest.mark.parametrize(
    ("key", "text", "value", "wanted"),
    [
        ("eps", "1e-3", 1e-3, {"eps": 1e-3}),
        ("betas", "(0.5, 0.6)", (0.5, 0.6), {"eps": 1e-6, "betas": (0.5, 0.6)}),
        ("foreach", "true", True, {"eps": 1e-6, "foreach": True}),
        ("eps", "null", None, {}),
    ],
)
def test_an_override_sets_one_key_of_params(key, text, value, wanted):
    path = f"dense_optimizer.custom_optimizer.params.{key}"
    for overrides in ([f"{path}={text}"], {path: value}):
        params = tzopt.loads(PLUGIN, overrides).dense_optimizer.custom_optimizer.params
        keywords = ast.parse(f"f({params})", mode="eval").body.keywords
        assert {word.arg: ast.literal_eval(word.value) for word in keywords} == wanted


@pytest.mark.parametrize(("given", "call"), [("a.config", r"load\("), ({}, r"loads\(")])
def test_build_says_what_to_call(given, call):
    with pytest.raises(TypeError, match=call):
        tzopt.build(given, torch.nn.Linear(1, 1))
