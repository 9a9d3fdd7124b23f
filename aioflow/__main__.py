"""The `aioflow` command."""

import sys


def main() -> None:
    try:
        from aioflow._cli.commands import run
    except ModuleNotFoundError as error:
        sys.exit(f"aioflow: the command needs aioflow's `cli` extra: {error}")
    run()


if __name__ == "__main__":
    main()
