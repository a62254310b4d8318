"""Write each oneof's members into the messages that repeat it, since protobuf cannot share one.

With --check, fail if a copy is stale instead.
"""

import re
import sys
from pathlib import Path

PROTOS = Path(__file__).parent.parent / "protos/tzopt/protos"
# Each oneof, the message in which it is edited, and those that get a copy.
COPIES = [
    ("optimizer", "SparseOptimizer", ["TableOptimizer"]),
    ("optimizer", "DenseOptimizer", ["PartOptimizer"]),
    (
        "learning_rate",
        "Phase",
        ["SparseOptimizer", "TableOptimizer", "DenseOptimizer", "PartOptimizer"],
    ),
]


def find_members(texts: dict[Path, str], message: str, oneof: str) -> tuple[Path, slice]:
    pattern = rf"^message {message} {{\n(?:(?!}}).*\n)*?  oneof {oneof} {{.*\n((?:.*\n)*?)  }}"
    for path, text in texts.items():
        if match := re.search(pattern, text, re.MULTILINE):
            return path, slice(*match.span(1))
    sys.exit(f"no message {message} has a oneof {oneof}")


def main() -> None:
    texts = {path: path.read_text("utf-8") for path in PROTOS.glob("*.proto")}
    for oneof, original, copies in COPIES:
        path, place = find_members(texts, original, oneof)
        members = texts[path][place]
        for copy in copies:
            path, place = find_members(texts, copy, oneof)
            if texts[path][place] == members:
                continue
            if "--check" in sys.argv:
                sys.exit(f"{copy}.{oneof} differs from {original}'s: edit that, and regenerate")
            texts[path] = texts[path][: place.start] + members + texts[path][place.stop :]
            path.write_text(texts[path], "utf-8")
            print(f"{copy}.{oneof} is now a copy of {original}.{oneof}")


if __name__ == "__main__":
    main()
