"""`tzopt lsp`, through a real client. In a text, `|` is the cursor."""

import asyncio
import subprocess
import sys

import pytest
import pytest_lsp
from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities

from tzopt.lsp.document import Document

pytestmark = pytest.mark.asyncio(loop_scope="module")

ADAM = "adam_optimizer { lr: 0.1 }"
SERVER = ClientServerConfig(server_command=[sys.executable, "-m", "tzopt", "lsp"])


@pytest_lsp.fixture(config=SERVER, scope="module")
async def client(lsp_client: pytest_lsp.LanguageClient):
    capabilities = client_capabilities("visual-studio-code")
    capabilities.workspace.did_change_watched_files = None
    await lsp_client.initialize_session(types.InitializeParams(capabilities))
    yield
    await lsp_client.shutdown_session()


def dense(inside):
    return f"dense_optimizer {{\n  {inside}\n}}\n"


def units(text):
    return len(text.encode("utf-16-le")) // 2


class Buffer:
    """A file that is open in the editor, and never saved."""

    def __init__(self, client, path):
        self.client, self.uri, self.version = client, path.as_uri(), 0
        self.name = types.TextDocumentIdentifier(self.uri)

    async def type(self, marked):
        """Returns its diagnostics."""
        lines = marked.partition("|")[0].split("\n")
        self.cursor = types.Position(len(lines) - 1, units(lines[-1]))
        self.text, self.version = marked.replace("|", "", 1), self.version + 1
        self.client.diagnostics.pop(self.uri, None)
        if self.version == 1:
            item = types.TextDocumentItem(self.uri, "pbtxt", 1, self.text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        else:
            item = types.VersionedTextDocumentIdentifier(self.version, self.uri)
            change = types.TextDocumentContentChangeWholeDocument(self.text)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(item, [change]))
        return await self.diagnostics()

    async def diagnostics(self):
        for _ in range(3000):
            if self.uri in self.client.diagnostics:
                return list(self.client.diagnostics.pop(self.uri))
            await asyncio.sleep(0.01)
        raise TimeoutError

    def edited(self, edit):
        lines = self.text.split("\n")
        start, end = (
            2 * (sum(units(line) + 1 for line in lines[: at.line]) + at.character)
            for at in (edit.range.start, edit.range.end)
        )
        data = self.text.encode("utf-16-le")
        return data[:start].decode("utf-16-le") + edit.new_text + data[end:].decode("utf-16-le")

    async def completions(self):
        asked = types.CompletionParams(self.name, self.cursor)
        return {i.label: i for i in await self.client.text_document_completion_async(asked)}


@pytest.fixture
def buffer(client, tmp_path):
    return Buffer(client, tmp_path / "a.config")


async def test_diagnostics_follow_the_unsaved_text(buffer):
    (found,) = await buffer.type(dense('part_optimizers { module: "😀" lr: |-1 } ' + ADAM))
    assert (found.code, found.severity) == ("out-of-range", types.DiagnosticSeverity.Error)
    assert found.range.start == buffer.cursor
    assert found.range.end.character == buffer.cursor.character + 2
    assert await buffer.type(dense(ADAM)) == []


@pytest.mark.parametrize(
    "text",
    [
        "CONFIG_X86=y\n# CONFIG_SMP is not set\n",
        '<?xml version="1.0"?>\n<configuration></configuration>',
        "process {\n  cpus = 4\n}\n",
        "model { ssd { } }\ntrain_config { batch_size: 8 optimizer { } num_steps: 9 }",
        '{"extends": "./tsconfig.base.json", "compilerOptions": {}}',
        "",
    ],
)
async def test_it_is_quiet_on_files_that_are_not_ours(buffer, text):
    assert await buffer.type(text) == []


async def test_it_knows_the_unit_and_sizes_in_tokens(buffer):
    block = dense(f"{ADAM} linear_decay_learning_rate {{ warmup_size: 8000000000 }}")
    (found,) = await buffer.type(block)
    assert "`schedule_unit: TOKENS`" in found.message
    assert await buffer.type(f"{block}num_tokens: 2000000000000 schedule_unit: |TOKENS") == []
    assert list(await buffer.completions()) == ["UPDATES", "STEPS", "TOKENS"]
    await buffer.type(block + "skip_spikes { | }")
    assert list(await buffer.completions()) == ["window", "sigmas"]


def rule(inside):
    return f"{ADAM} part_optimizers {{ lr: 0.01 {inside} }}"


def schedule(name, inside):
    return f"{ADAM} {name}_learning_rate {{ {inside} }}"


def vary(setting):
    return f'{ADAM} vary {{ setting: "{setting}" segments {{ to: 0.5 size: 9 }} }}'


def allow(code):
    return f'{ADAM} }} allow: "{code}" grad_scaler {{'


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("adam_optimzer { lr: 0.1 }", ADAM),
        ("adam_optimizer { learning_rate: 0.1 }", ADAM),
        ("adam_optimizer { LR: 0.1 }", ADAM),
        ("adam_optimizer { lr = 0.1 }", ADAM),
        ("adam_optimizer { lr 0.1 }", ADAM),
        ("adam_optimizer { lr: 0,1 }", ADAM),
        ('adam_optimizer { lr: "0.1" }', ADAM),
        (f"{ADAM} // fast", f"{ADAM} # fast"),
        (f"{ADAM} half_precision: MASTER_WEIGHT", f"{ADAM} half_precision: MASTER_WEIGHTS"),
        (f"{ADAM} /* very\n fast */", f"{ADAM} # very\n# fast"),
        ("adam_optimizer { lr: 1e3 }", "adam_optimizer { lr: 1e-3 }"),
        ("adam_optimizer { lr: 0.1 fused: TRUE }", "adam_optimizer { lr: 0.1 fused: true }"),
        (vary("bet1"), vary("beta1")),
        (allow("octl"), allow("octal")),
        (schedule("constant", "warmup_size: 0100"), schedule("constant", "warmup_size: 100")),
        (schedule("constant", "warmup_size: 1,000"), schedule("constant", "warmup_size: 1000")),
        (rule("module: head"), rule('module: "head"')),
        (rule("module: “head”"), rule('module: "head"')),
        (rule('module: "head'), rule('module: "head"')),
        (rule('module: ("a", "b")'), rule('module: ["a", "b"]')),
        (rule('module: ["a",]'), rule('module: ["a"]')),
        (rule(r'regex_pattern: "\bhead"'), rule(r'regex_pattern: "\\bhead"')),
        (schedule("constant", "warmup_size: 1e3"), schedule("constant", "warmup_size: 1000")),
        (schedule("constant", "warmup_size: 0.1"), schedule("constant", "warmup_ratio: 0.1")),
        (
            'custom_optimizer { type: "NAdamm" lr: 0.1 }',
            'custom_optimizer { type: "NAdam" lr: 0.1 }',
        ),
        (
            f'{ADAM} }} grad_clipping {{ clipping_type: "nrom"',
            f'{ADAM} }} grad_clipping {{ clipping_type: "norm"',
        ),
    ],
)
async def test_a_quick_fix_mends_the_text(buffer, wrong, right):
    found = await buffer.type(dense(wrong))
    asked = types.CodeActionParams(buffer.name, found[0].range, types.CodeActionContext(found))
    action, *_ = await buffer.client.text_document_code_action_async(asked)
    (edit,) = action.edit.changes[buffer.uri]
    assert buffer.edited(edit) == dense(right)
    assert await buffer.type(dense(right)) == []


async def test_no_fix_is_offered_that_would_make_another_mistake(buffer):
    (found,) = await buffer.type(dense("adam_optimizer { lr: 0.1 learning_rate: 0.2 }"))
    asked = types.CodeActionParams(buffer.name, found.range, types.CodeActionContext([found]))
    assert not await buffer.client.text_document_code_action_async(asked)


@pytest.mark.parametrize(
    ("text", "offered", "withheld"),
    [
        ("|", "dense_optimizer", "lr"),
        ("dense_optimizer {\n  ad|", "adamw_optimizer", "rowwise_adagrad_optimizer"),
        ("dense_optimizer { adam_optimizer { lr: 0.1 be|", "beta1", "lr"),
        (dense(f"{ADAM} |"), "cosine_annealing_learning_rate", "sgd_optimizer"),
        (dense("half_precision: |"), "STOCHASTIC", "true"),
        (dense("adam_optimizer { lr: \n fused: t|"), "true", "lr"),
        (dense(ADAM) + 'grad_clipping { clipping_type: "n|', "norm", "true"),
        ('a { b: "}" } train_config { sparse_optimizer { | } }', "table_optimizers", "no_decay"),
        ('{"dense_optimizer": {"sgd_optimizer": {"mo|', "momentum", "beta1"),
    ],
)
async def test_completion_offers_what_is_legal_there(buffer, text, offered, withheld):
    await buffer.type(text)
    items = await buffer.completions()
    assert offered in items and withheld not in items


@pytest.mark.parametrize(
    "text", [dense("# |"), dense("// a|"), dense(ADAM) + "model_config { | }", "CONFIG_A=|"]
)
async def test_completion_offers_nothing_elsewhere(buffer, text):
    await buffer.type(text)
    assert await buffer.completions() == {}


async def test_a_completion_replaces_the_half_typed_word(buffer):
    await buffer.type(dense("adam_optimizer { bet| }"))
    edit = (await buffer.completions())["beta2"].text_edit
    assert buffer.edited(edit) == dense("adam_optimizer { beta2:  }")


async def test_hover_has_the_comment_the_default_and_the_range(buffer):
    await buffer.type(dense(schedule("exponential_decay", "decay_fac|tor: 0.5")))
    hover = await buffer.client.text_document_hover_async(
        types.HoverParams(buffer.name, buffer.cursor)
    )
    for part in ("What the rate is multiplied by", "Default: `0.95`", "at least 0"):
        assert part in hover.contents.value


async def test_a_base_is_followed_on_disk_and_unsaved(client, buffer, tmp_path):
    (tmp_path / "base.config").write_text(dense("adam_optimizer { lr: -1 }"))
    base = Buffer(client, tmp_path / "base.config")
    (found,) = await buffer.type('num_steps: 5\nextends: "ba|se.config"')
    (related,) = found.related_information
    assert (found.range.start.line, related.location.uri) == (1, base.uri)
    asked = types.DefinitionParams(buffer.name, buffer.cursor)
    assert (await client.text_document_definition_async(asked)).uri == base.uri
    assert await base.type(dense(ADAM)) == []
    assert await buffer.diagnostics() == []


@pytest.mark.parametrize(("encoding", "unit"), [("utf-8", 1), ("utf-16", 2), ("utf-32", 4)])
async def test_columns_count_the_clients_units_and_only_line_ends_end_lines(encoding, unit):
    def columns(text):
        return len(text.encode(encoding if unit == 1 else f"{encoding}-le")) // unit

    document = Document("untitled:a", "\ufeffé😀a\r\n\f😀b", encoding)
    for letter, line, before in ("a", 0, "\ufeffé😀"), ("b", 1, "\f😀"):
        offset, position = document.source.text.index(letter), types.Position(line, columns(before))
        assert (document.position(offset), document.offset(position)) == (position, offset)
        assert document.offset(types.Position(line, 99)) == offset + 1
    assert document.offset(types.Position(9, 0)) == len(document.source.text)


async def test_the_server_imports_no_torch():
    code = "import sys, tzopt.lsp.server, tzopt.cli.convert; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_it_ends_quietly_when_the_editor_goes():
    command = [sys.executable, "-m", "tzopt", "lsp"]
    ended = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
