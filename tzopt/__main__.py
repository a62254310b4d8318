"""The `tzopt` command as a process of its own."""

import gc
import sys

from tzopt.cli import main


def run_and_exit() -> None:
    status = main()
    gc.freeze()  # a last search for cycles would take a seventh of the time of a `check`
    sys.exit(status)


if __name__ == "__main__":
    run_and_exit()
