"""Every diagnostic's code. `docs/reference/diagnostics.md` says what each means."""

ERRORS = (
    *("unreadable", "too-large", "wrong-format", "syntax", "unknown-field", "duplicate"),
    *("bad-value", "out-of-range", "missing", "conflict", "bad-list", "bad-regex", "bad-params"),
    *("bad-override", "bad-plugin", "too-many"),
    *("untrained", "tied-weight", "bad-group", "wrong-order", "unsupported"),
)
LIFTABLE = ("accumulates-twice", "changes-result", "upstream-fault")
"""Errors about a result that a user may want after all, and which `allow` therefore lifts."""
WARNINGS = (
    *("unknown-setting", "default-lr", "unlikely-value", "no-effect", "run-length", "above-lr"),
    *("hidden-rule", "octal", "backspace", "wasted-state", "unseen-plugin", "changed-meaning"),
    *("no-match", "rounds-away", "left-to-trainer", "inexact", "object-in-state"),
    *("overruled", "undriven", "nonfinite", "interrupted", "lost-state", "drift"),
)
# Stored configs may allow `unaveraged`, which nothing reports.
ALLOWABLE = (*WARNINGS, *LIFTABLE, "unaveraged")
