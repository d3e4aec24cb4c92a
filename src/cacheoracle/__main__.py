"""Starts the command line."""

import gc


def main() -> None:
    gc.set_threshold(100_000)  # imports make many objects and no garbage, so this comes before them
    from cacheoracle import cli

    cli.main()


if __name__ == "__main__":
    main()
