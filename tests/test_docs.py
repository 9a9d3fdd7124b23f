"""Runs the manual's Python blocks. A text block right after one is what it must print.

A block that begins with a file's name is a whole program, or a test file whose output must contain
those lines. The other blocks of a page share their variables.
"""

import ast
import inspect
import re
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT

import aioflow

pytestmark = pytest.mark.real_time
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```(?:text|console)\n(.*?)```)?", re.DOTALL)
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


def run_file(name, source, folder, *args):
    (folder / name).write_text(source)
    command = [sys.executable, *["-m", "pytest"] * name.startswith("test_"), name, *args]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return (run.stdout + run.stderr).replace(f"{folder}/", "")


def check_crash_and_restart(name, source, printed, folder):
    """On a busy machine, the last line before the kill may not have been recorded in time."""
    _, first, second = (run.splitlines() for run in printed.split(f"$ python {name}"))
    assert first[0] == " --crash" and first[-1] == "Killed"
    assert run_file(name, source, folder, "--crash").splitlines() == first[1:-1]
    assert run_file(name, source, folder).splitlines() in (second[1:], [first[-2], *second[1:]])


def check_file(name, source, printed, folder):
    output = run_file(name, source, folder)
    if name.startswith("test_"):
        assert printed and all(line in output for line in printed.splitlines()), output
    else:  # of a deadlock's traceback, the manual shows only the report
        shown, wanted = (text.split("DeadlockError: ")[-1].strip() for text in (output, printed))
        assert shown == wanted


async def run_page(page, capsys, folder):
    namespace = {"__name__": __name__}
    for source, printed in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\w+\.py)\n", source):
            check = check_crash_and_restart if printed.startswith("$") else check_file
            check(named[1], source, printed, folder)
            continue
        result = eval(compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(result):
            await result
        assert capsys.readouterr().out == printed, source


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
async def test_code_blocks(page, capsys, tmp_path, monkeypatch):
    monkeypatch.delenv("REDIS_URL", raising=False)
    monkeypatch.chdir(tmp_path)
    await run_page(page, capsys, tmp_path)


@pytest.mark.parametrize("name", ["recipes.md", "deployment.md", "threads.md"])
@pytest.mark.parametrize("fixture", ["server", "sqlite_file"])
async def test_code_blocks_on_a_store(name, fixture, capsys, tmp_path, monkeypatch, request):
    monkeypatch.setenv("REDIS_URL", request.getfixturevalue(fixture).url)
    await run_page(ROOT / "docs" / name, capsys, tmp_path)


def test_the_tutorials_test_fails_without_its_lease(tmp_path):
    blocks = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())
    [source] = [source for source, _ in blocks if source.startswith("# test_cook.py")]
    plain = source.replace("async with orders.lease() as order:", "if order := await orders:")
    output = run_file("test_cook.py", plain, tmp_path)
    assert "1 failed" in output and "test_cook.py:8 in cook" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    modules = aioflow, aioflow.abc, aioflow.metrics, aioflow.testing
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == sorted(public)


def test_the_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    newest = re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert aioflow.__version__ == version == newest
