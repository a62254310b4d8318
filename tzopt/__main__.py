"""The `tzopt` command as a process of its own."""

import gc
import sys


def run_and_exit() -> None:
    gc.set_threshold(50_000)  # what a command imports and reads is kept, so searches find little
    from tzopt.cli import main

    status = main()
    gc.freeze()  # a last search for cycles would take a seventh of the time of a `check`
    sys.exit(status)


if __name__ == "__main__":
    run_and_exit()
