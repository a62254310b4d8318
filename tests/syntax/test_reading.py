"""The reader, against protobuf's own and on files as people save them."""

import codecs
import json
import math
import warnings

import pytest
from google.protobuf import json_format, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import tzopt
from tzopt.diagnostics import Source
from tzopt.protos import train_pb2
from tzopt.resolve.read import read
from tzopt.syntax import schema

CLEAN = """\
# a comment
dense_optimizer {
  adam_optimizer { lr: 0.001 }
  part_optimizers { regex_pattern: "head.*" lr: 0.1 }
}
num_steps: 100
"""
WANTED = text_format.Parse(CLEAN, tzopt.TrainConfig())
AS_JSON = json_format.MessageToJson(WANTED)


def read_text(text):
    config, _, report = read(Source("test", text))
    return config, report.diagnostics


SPACE = st.sampled_from([" ", "\n", "\t ", "  # note } {\n"])


@st.composite
def scalars(draw, field):
    limits = schema.limits_of(field)
    if field.enum_type:
        value = draw(st.sampled_from(list(field.enum_type.values)))
        return draw(st.sampled_from([value.name, str(value.number)]))
    if field.type == field.TYPE_BOOL:
        return draw(st.sampled_from(["true", "false", "True", "False", "t", "f", "1", "0"]))
    if field.type in (field.TYPE_UINT32, field.TYPE_UINT64):
        form = draw(st.sampled_from(["{}", "0x{:x}", "0{:o}", "+{}"]))
        return form.format(
            draw(st.integers(int(limits.gte or 1), int(limits.lt or limits.lte or 2**32) - 1))
        )
    if field.type == field.TYPE_DOUBLE:
        low = 1.1 if limits.gt else 0.001
        is_negative = limits.HasField("lte") and limits.lte == 0
        value = draw(st.floats(low, low + 0.8)) * (-1 if is_negative else 1)
        return draw(st.sampled_from(["{}", "{:e}", "{:E}", "{}f"])).format(value)
    if limits.choices:
        return f'"{draw(st.sampled_from(list(limits.choices))).upper()}"'
    pieces = st.sampled_from(
        ["a", ".*", "é", "名", "#", "{", r"\\", r"\n", r"\x41", r"\101", r"\'"]
    )
    strings = st.tuples(st.sampled_from("\"'"), st.lists(pieces, max_size=4).map("".join))
    return " ".join(q + text + q for q, text in draw(st.lists(strings, min_size=1, max_size=2)))


@st.composite
def texts(draw, descriptor=schema.ROOT, depth=0):
    """Valid text in every spelling, with values in range, whether or not it makes sense."""
    fields = [f for f in descriptor.fields if depth < 4 or not f.message_type]
    fields = [f for f in fields if f.name != "extends"]  # which reading resolves
    chosen = st.lists(
        st.sampled_from(fields), max_size=4, unique_by=lambda f: (f.containing_oneof or f).name
    )
    text = ""
    for field in draw(chosen):
        # Two of `vary` could draw the same setting, which is a true duplicate.
        may_repeat = schema.is_repeated(field) and field.name != "vary"
        count = draw(st.integers(1, 3)) if may_repeat else 1
        if field.message_type:
            left, right = draw(st.sampled_from(["{}", "<>"]))
            values = [
                left + draw(texts(field.message_type, depth + 1)) + right for _ in range(count)
            ]
        else:
            values = [draw(scalars(field)) for _ in range(count)]
        colon = draw(st.sampled_from(["", ":"])) if field.message_type else ":"
        if schema.is_repeated(field) and draw(st.booleans()):
            values = ["[" + ", ".join(values) + "]"]
        for value in values:
            end = draw(st.sampled_from(["", ",", ";"]))
            text += f"{field.name}{colon}{draw(SPACE)}{value}{end}{draw(SPACE)}"
    return text


@settings(max_examples=300)
@given(texts())
def test_valid_text_reads_as_protobuf_reads_it(text):
    wanted = text_format.Parse(text, tzopt.TrainConfig())
    config, diagnostics = read_text(text)
    assert config == wanted
    assert not [d for d in diagnostics if d.code in ("syntax", "unknown-field", "duplicate")]
    assert read_text(json_format.MessageToJson(wanted))[0] == wanted
    # A pipeline's defaults are written out.
    given = {field.name for field, _ in wanted.ListFields()}
    if given & {"gradient_accumulation_steps", "grad_scaler"} and "schedule_unit" not in given:
        wanted.schedule_unit = train_pb2.STEPS
    if (dense := wanted.dense_optimizer).HasField("ema"):
        dense.ema.buffers = dense.ema.buffers
    assert read_text(f'model_dir: "}}" other {{ a: "{{" }} train_config {{{text}}}')[0] == wanted


def test_an_open_brace_does_not_make_the_rest_of_a_pipeline_ours():
    features = "feature_configs {\n  boundaries: [" + "1, " * 1000 + "1]\n}\n"
    ours = "train_config {\n  dense_optimizer {\n    adam_optimizer { lr: 0.1\n  }\n}\n"
    # More values than our own blocks may hold.
    [found] = read_text(ours + features * 250)[1]
    assert (found.line, found.message) == (3, "`adam_optimizer` is never closed")


DEBRIS = st.sampled_from(
    [*"{}[]<>:,;\"'#\\=()\n\0\x1b“", "//", "/*", "1e999", "-", "\udc80", "null"]
)


@settings(max_examples=600)
@given(st.one_of(texts(), st.sampled_from([CLEAN, AS_JSON])), st.data())
def test_mangled_text_gives_diagnostics_and_never_an_exception(text, data):
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, len(text)))
        inserted = data.draw(st.one_of(DEBRIS, st.text(max_size=3)))
        text = text[:start] + inserted + text[start + data.draw(st.integers(0, 5)) :]
    config, diagnostics = read_text(text)
    for diagnostic in diagnostics:
        assert diagnostic.help and diagnostic.line >= 1 and diagnostic.column >= 1
        assert all(line.isprintable() and len(line) < 700 for line in str(diagnostic).split("\n"))
    if not diagnostics and text.isascii() and not text.lstrip().startswith("{"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert config == text_format.Parse(text.replace("\r", "\n"), tzopt.TrainConfig())


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.encode("utf-32-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(" ", "\t").encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        CLEAN.replace(" ", "\xa0").encode("latin-1"),
        CLEAN.replace("a comment", "学习率調整").encode("gbk"),
        CLEAN.replace("a comment", "réglé").encode("latin-1"),
        CLEAN.replace(" {", ": {").encode(),
        CLEAN.replace("{", "<").replace("}", ">").encode(),
        CLEAN.replace("0.001", "1e-3f").encode(),
        f'path: "d\xe9j\xe0" train_config {{\n{CLEAN} mixed_precision: "BF16" }}'.encode("latin-1"),
        AS_JSON.encode("utf-16"),
        AS_JSON.replace("  ", "\xa0").encode(),
        AS_JSON.replace("100", '"100"').encode(),
        json.dumps(
            {"modelDir": "x", "trainConfig": {**json.loads(AS_JSON), "saveCheckpointsSteps": 5}}
        ).encode(),
        json_format.MessageToJson(WANTED, preserving_proto_field_name=True).encode(),
    ],
    ids=lambda data: repr(data[:14]),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    path = tmp_path / "my train.config"
    path.write_bytes(data)
    assert tzopt.load(path) == WANTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace('"head.*"', "“head.*”"), "curly quotes"),
        (CLEAN.replace("#", "//"), "comments start with `#`"),
        (CLEAN.replace("lr: 0.001", "lr = 0.001"), "`lr: ...`"),
        (CLEAN.replace("0.001", "None"), "no `None`"),
        (CLEAN.replace("100", "1e4"), "`10000`"),
        (CLEAN.replace("0.001", "0,001"), "decimal point"),
        (CLEAN.replace("100", "1,000"), "thousands separator"),
        (CLEAN.replace("lr: 0.001", "LR: 0.001"), "letter case"),
        (CLEAN.replace("lr: 0.001", "lr: 0.001 amsgrad: TRUE"), "letter case"),
        (CLEAN.replace("0.001", "1e-3 * 2"), "found `*`"),
        (CLEAN.replace('.*"', ".*"), "not closed"),
        ("", "empty"),
        ("# only this\n", "empty"),
        ("dense_optimizer:\n  adam_optimizer:\n    lr: 0.1\n", "YAML"),
        ("train_config { optimizer_config { adam_optimizer {} } }", "EasyRec"),
        (f"train_confg {{\n{CLEAN}}}", "did you mean `train_config`"),
        (f"train_config {{\n{CLEAN}}} num_epochs: 3", "outside `train_config`"),
        ("\x80\x02\0\0\0binary", "binary"),
        (AS_JSON.replace("100", "100 // steps"), "no comments"),
        (AS_JSON.replace("100", "100,"), "comma"),
        (AS_JSON.replace("100", '100, "num_steps": 5'), "given beside"),
        ("a {" * 101, "nested"),
        ("dense_optimizer {" * 200_000, "nested"),
        ('{"a":' * 200_000, "nested"),
        (" " * (16 * 2**20 + 1), "16 MiB"),
    ],
    ids=lambda value: value[:20] if len(value) < 40 else "",
)
def test_a_slip_gets_an_error_that_names_its_cause(text, cause):
    with pytest.raises(tzopt.ConfigError) as caught:
        tzopt.loads(text)
    assert cause in str(caught.value.diagnostics[0])
    assert len(str(caught.value)) < 1000


def test_a_missing_brace_is_found_by_indentation_and_hides_nothing():
    text = """\
dense_optimizer {
  adam_optimizer {
    lr: 0.1
  constant_learning_rate {
    warmup: 5
  }
}"""
    assert [(d.line, d.code) for d in read_text(text)[1]] == [(2, "syntax"), (5, "unknown-field")]


def test_a_long_header_of_the_wrong_comments():
    with pytest.raises(tzopt.ConfigError, match="too many mistakes") as caught:
        tzopt.loads("// licence\n" * 500 + CLEAN)
    assert str(caught.value).count("// licence") < 5


def test_prose_is_not_echoed():
    diagnostics = read_text("It was the best of times, it was the worst of times. " * 5000)[1]
    assert diagnostics[-1].code == "too-many"
    assert sum(len(str(d)) for d in diagnostics) < 3000


@pytest.mark.parametrize("data", [CLEAN.encode("utf-16")[:-1], b"\0\0\0\x01\xff\x11\x11\x11"])
def test_bytes_that_are_no_text_are_the_wrong_format(tmp_path, data):
    (tmp_path / "a.config").write_bytes(data)
    assert [found.code for found in tzopt.check(tmp_path / "a.config")] == ["wrong-format"]


def test_check_reports_a_file_that_it_cannot_read(tmp_path):
    assert [d.code for p in (tmp_path, tmp_path / "x") for d in tzopt.check(p)] == [
        "unreadable"
    ] * 2


class TestOverrides:
    def test_a_field_a_list_item_and_a_new_item(self):
        config = tzopt.loads(
            CLEAN,
            [
                "dense_optimizer.adam_optimizer.lr=3e-4",
                r"dense_optimizer.part_optimizers[0].regex_pattern=top\..*",
                'dense_optimizer.part_optimizers[1]={ module: "a" frozen: true }',
                "dense_optimizer.part_optimizers[1].module[1]=b",
                "train_config.grad_clipping.clipping_type=norm",
                "grad_clipping.norm_type = inf",
            ],
        )
        first, second = config.dense_optimizer.part_optimizers
        assert config.dense_optimizer.adam_optimizer.lr == 3e-4
        assert (first.regex_pattern, first.lr, second.module) == (r"top\..*", 0.1, ["a", "b"])
        assert config.grad_clipping.norm_type == math.inf

    @pytest.mark.parametrize("text", [CLEAN, AS_JSON])
    def test_a_oneof_member_replaces_the_other(self, text):
        dense = tzopt.loads(text, ["dense_optimizer.sgd_optimizer.lr=0.5"]).dense_optimizer
        assert (dense.WhichOneof("optimizer"), dense.sgd_optimizer.lr) == ("sgd_optimizer", 0.5)

    def test_null_removes_and_makes_nothing_on_its_way(self):
        paths = ["num_steps", "dense_optimizer.part_optimizers[0]", "dense_optimizer.ema.decay"]
        config = tzopt.loads(CLEAN, [f"{path}=null" for path in paths])
        assert config == tzopt.loads("dense_optimizer { adam_optimizer { lr: 0.001 } }")

    @pytest.mark.parametrize("empty", [[], {}])
    def test_an_empty_container_is_no_value(self, empty):
        with pytest.raises(tzopt.ConfigError, match="`num_steps` takes"):
            tzopt.loads(CLEAN, {"num_steps": empty})

    def test_a_list_is_replaced_whole(self):
        path = "dense_optimizer.piecewise_constant_learning_rate"
        changes = [f"{path}.boundaries=[1]", f"{path}.boundaries=[5, 9]", f"{path}.factors=[1, 2]"]
        schedule = tzopt.loads(CLEAN, changes).dense_optimizer.piecewise_constant_learning_rate
        assert schedule.boundaries == [5, 9]

    @pytest.mark.parametrize(
        ("override", "words"),
        [
            ("dense_optimizer.adam_optimizer.lr=-1", "at least 0"),
            ("dense_optimizer.adam_optimizer.lrr=1", "did you mean `lr`"),
            ("dense_optimizer.adam_optimizer.lr=1 2", "end of the value"),
            ("dense_optimizer.part_optimizers.lr=1", "say which one"),
            ("dense_optimizer.part_optimizers[5].lr=1", "has 1 items"),
            ("num_steps.x=1", "has no fields"),
            ("num_steps[0]=1", "not a list"),
            ("num_steps=[]", "takes one value"),
            ("dense_optimizer={ a=1 * * * * }", "plain colon"),
            ("num_steps=", "not an override"),
            ("dense_optimizer.lr=0.1", "belongs inside `adam_optimizer`"),
            ("mixed_precision=BF16", "has no field"),
        ],
    )
    def test_it_is_checked_like_the_file(self, override, words):
        with pytest.raises(tzopt.ConfigError, match=f"(?s)<override 1>:1.*{words}"):
            tzopt.loads(CLEAN, [override])
