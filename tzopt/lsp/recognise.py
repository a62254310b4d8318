"""Whether a text is our config. Kernels, .NET, Nextflow and EasyRec also write `.config` files."""

from __future__ import annotations

import re

from tzopt.diagnostics import Source, nearest
from tzopt.lsp.outline import Outline
from tzopt.protos.optimizer_pb2 import DenseOptimizer
from tzopt.syntax import schema
from tzopt.syntax.names import belongs_to_trainer, snake_case

_BLOCK = re.compile(r"""(?:dense|sparse)(?:_o|O)ptimizer"?\s*(?::\s*)?\{""")
_COMMENT = re.compile(r"#[^\n]*")
_FIRST_WORD = re.compile(r"""(?:\{\s*)?"?[a-z_]*"?\s*\}?""")
_OPTIMIZERS = schema.members(DenseOptimizer.DESCRIPTOR, "optimizer")


def is_ours(source: Source) -> bool:
    if _has_optimizer_block(source.text):
        return True
    outline = Outline(source)
    names = [snake_case(name.unquoted) for name in outline.config.names[:200]]
    # A misspelt block, or an optimizer that lacks the block around it.
    if any(name in _OPTIMIZERS or nearest(name, schema.BLOCKS, cutoff=0.85) for name in names):
        return True
    known = [name for name in names if name in schema.ROOT.fields_by_name]
    if outline.extends:
        # JSON's `extends` is as likely TypeScript's or ESLint's, and YAML's has no quotes.
        return len(known) > 1 if outline.is_json else outline.extends.text[0] in "\"'"
    # One of our names proves nothing: TensorFlow's pipelines have `num_steps` too.
    has_begun = bool(known) or outline.config is not outline.top
    return has_begun and all(name in known or belongs_to_trainer(name) for name in names)


def is_just_begun(source: Source) -> bool:
    """Whether it has at most one word, and so may yet become ours."""
    return bool(_FIRST_WORD.fullmatch(_COMMENT.sub("", source.text).strip()))


def _has_optimizer_block(text: str) -> bool:
    """At any depth, since one missing brace further up moves all that follows."""
    for match in _BLOCK.finditer(text):
        line_start = text.rfind("\n", 0, match.start()) + 1
        if "#" not in text[line_start : match.start()]:
            return True
    return False
