"""Importing what only some users need."""

import importlib
from typing import Any


def library(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"this needs aioflow's `{extra}` extra: {error}") from error
