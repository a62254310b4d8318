"""Measure tzopt beside its peers, and hold each figure against its goal. Needs Linux."""

from __future__ import annotations

import argparse
import os
from collections import defaultdict

from benchmarks import report
from benchmarks.figures import Figure
from benchmarks.process import in_fresh_process

# By name, so that a row's process imports only what that row needs.
ROWS = {
    "check": "reading:check_one_file",
    "read": "reading:read_pipeline",
    "editor": "reading:recheck_in_the_editor",
    "adamw": "dense:adamw",
    "guard": "dense:guarded_adamw",
    "adafactor": "dense:adafactor",
    "adabelief": "dense:adabelief",
    "lion": "formulas:lion",
    "lamb": "formulas:lamb",
    "muon": "formulas:muon",
    "experts": "formulas:muon_on_experts",
    "ftrl": "formulas:ftrl",
    "compiled": "formulas:compiled",
    "rules": "whole_step:many_rules",
    "small": "whole_step:small_model",
    "accumulation": "whole_step:accumulation",
    "master-weights": "whole_step:master_weights",
    "stochastic": "whole_step:stochastic",
    "sparse-adam": "tables:sparse_adam",
    "at-step": "tables:at_step_adagrad",
    "sharded-tables": "many_tables:sharded_tables",
    "plain-tables": "many_tables:plain_tables",
    "dlrm": "dlrm:whole_step",
    "checkpoints": "checkpoints:save_and_load",
    "more-parameters": "building:ten_times_the_model",
    "more-rows": "tables:ten_times_the_rows",
    "more-files": "reading:check_many_files",
    "more-text": "reading:ten_times_the_file",
    "more-steps": "growth:many_steps",
}
# These only run Python, so further thread counts would tell nothing.
_RUN_ONCE = ("editor", "more-parameters", "more-files", "more-text", "more-steps")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--threads", type=int, action="append", help="repeatable; default 1 and 2")
    parser.add_argument("--markdown", action="store_true", help="end with a table for the docs")
    options = parser.parse_args()
    cores, thread_counts = sorted(os.sched_getaffinity(0)), options.threads or [1, 2]
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"no row {unknown[0]!r}: choose from {', '.join(ROWS)}")
    if not all(1 <= threads <= len(cores) for threads in thread_counts):
        parser.error(f"--threads must be from 1 to {len(cores)}, the cores of this machine")

    print(report.machine(), end="\n\n", flush=True)
    table: defaultdict[tuple[str, str], dict[int, Figure]] = defaultdict(dict)
    for row in options.rows or ROWS:
        for threads in thread_counts[:1] if row in _RUN_ONCE else thread_counts:
            for figure in in_fresh_process(f"benchmarks.{ROWS[row]}", cores[-threads:]):
                print(report.line(figure, threads), flush=True)
                table[figure.work, figure.peer][threads] = figure
    if options.markdown:
        print(f"\n{report.markdown(table.values(), thread_counts)}")


if __name__ == "__main__":
    main()
