"""The protocol's rules on the order of messages, over the server's stdin and stdout."""

import json
import re
import subprocess
import sys

import pytest

URI = "untitled:a"
START = ("initialize", {"processId": None, "capabilities": {}})
PLACE = {"textDocument": {"uri": URI}, "position": {"line": 0, "character": 1}}
HOVER = ("textDocument/hover", PLACE)
ITEM = {"uri": URI, "languageId": "pbtxt", "version": 1, "text": "num_steps: 5 dense_optimizer {}"}
OPEN = ("textDocument/didOpen", {"textDocument": ITEM})


def serve(*messages):
    """Each is `(id, method, params)`, with no id for a notification."""
    frames = b""
    for message in messages:
        fields = dict(zip(("id", "method", "params"), message, strict=False), jsonrpc="2.0")
        body = json.dumps({name: value for name, value in fields.items() if value is not None})
        frames += f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
    command = [sys.executable, "-m", "tzopt", "lsp"]
    done = subprocess.run(command, input=frames, capture_output=True, timeout=120)
    bodies = re.split(rb"Content-Length: .*?\r\n\r\n", done.stdout, flags=re.DOTALL)[1:]
    answers = [answer for answer in map(json.loads, bodies) if "id" in answer]
    return done.returncode, {
        a["id"]: a["error"]["code"] if "error" in a else a["result"] for a in answers
    }


def test_each_request_gets_the_answer_that_its_moment_calls_for():
    status, answers = serve(
        ("early", *HOVER),
        ("early shutdown", "shutdown"),
        (None, *OPEN),
        ("bad start", "initialize", {"processId": None}),
        ("start", *START),
        ("never opened", *HOVER),
        ("restart", *START),
        ("unknown", "$/unknown", {}),
        ("bad params", "textDocument/hover", {"textDocument": {}}),
        (None, *OPEN),
        ("opened", *HOVER),
        ("shutdown", "shutdown"),
        ("late", *HOVER),
        ("late shutdown", "shutdown"),
        ("late start", *START),
        (None, "exit"),
    )
    assert "capabilities" in answers.pop("start")
    assert "num_steps" in answers.pop("opened")["contents"]["value"]
    assert answers == {
        **dict.fromkeys(["early", "early shutdown"], -32002),
        **dict.fromkeys(["bad start", "bad params"], -32602),
        **dict.fromkeys(["never opened", "shutdown"]),
        **dict.fromkeys(["restart", "late", "late shutdown", "late start"], -32600),
        "unknown": -32601,
    }
    assert status == 0


@pytest.mark.parametrize("before", [[(1, "shutdown")], [(1, *START)]], ids=["unstarted", "running"])
def test_an_exit_without_a_shutdown_is_a_failure(before):
    status, answers = serve(*before, (None, "exit"), (2, *HOVER))
    assert (status, list(answers)) == (1, [1])
