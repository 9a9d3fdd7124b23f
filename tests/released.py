"""The released code, taken from git, to run beside today's."""

import atexit
import functools
import importlib.util
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "9e89cd0"
NAME = "aioflow_released"


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    command = ["git", "archive", RELEASE, "aioflow"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder.name, filter="data")
    return folder


@functools.cache
def released():
    """Import it under another name. Its modules import each other by relative paths."""
    source = Path(_folder().name, "aioflow", "__init__.py")
    spec = importlib.util.spec_from_file_location(NAME, source)
    package = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
