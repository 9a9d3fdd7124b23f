import importlib.util
import os
from pathlib import Path

import pytest
from helpers import missing


@pytest.fixture(scope="module")
def folder():
    """The folder of the real model."""
    for name in ("fastapi", "uvicorn", "onnxruntime", "tokenizers", "huggingface_hub"):
        if not importlib.util.find_spec(name):
            missing(f"the `service` extra is not installed (no {name})")
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    named = os.environ.get("AIOFLOW_MODEL")
    if not named and not isinstance(cached, str):
        missing("the model is not downloaded: run `make model`, or set AIOFLOW_MODEL to its folder")
    return Path(named) if named else Path(cached).parent.parent
