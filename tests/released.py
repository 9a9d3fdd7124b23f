"""The released code, taken from git, to run beside today's."""

import atexit
import functools
import importlib.util
import io
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMITS = {"0.1": "9e89cd0", "0.2": "b32bb1d"}


def _extract(version):
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    command = ["git", "archive", COMMITS[version], "aioflow"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder.name, filter="data")
    return Path(folder.name, "aioflow")


@functools.cache
def released(version):
    """Import a release under another name, by which its modules then import each other."""
    name, folder = f"aioflow_{version.replace('.', '_')}", _extract(version)
    for file in folder.rglob("*.py"):
        source = file.read_text("utf-8")
        file.write_text(re.sub(r"\bfrom aioflow\b", f"from {name}", source), "utf-8")
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package
