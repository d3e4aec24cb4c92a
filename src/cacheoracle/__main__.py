"""Starts the command line."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and no garbage, so this comes before them
    if sys.argv[1:2] == ["check"]:
        # It alternates between two pools of threads. If the idle one spins, it takes the cores from the other.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    from cacheoracle import cli

    cli.main()


if __name__ == "__main__":
    main()
