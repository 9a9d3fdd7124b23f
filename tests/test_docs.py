"""Runs the manual's Python blocks. A text block right after one is what it must print."""

import ast
import inspect
import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.real_time
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


async def run_page(page, capsys, folder):
    namespace = {"__name__": "manual"}
    for source, printed in BLOCK.findall(page.read_text()):
        if re.search(r"^(asyncio\.)?run\(", source, re.MULTILINE):  # a whole program
            (folder / "app.py").write_text(source)
            run = subprocess.run([sys.executable, "app.py"], cwd=folder, capture_output=True)
            output = (run.stdout + run.stderr).decode()
            shown = output.replace(f"{folder}/", "").split("DeadlockError: ")[-1]
            assert shown.strip() == printed.split("DeadlockError: ")[-1].strip()
            continue
        result = eval(compile(source, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(result):
            await result
        assert capsys.readouterr().out == printed, source


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
async def test_code_blocks(page, capsys, tmp_path, monkeypatch):
    monkeypatch.delenv("REDIS_URL", raising=False)
    await run_page(page, capsys, tmp_path)


@pytest.mark.parametrize("name", ["recipes.md", "deployment.md", "threads.md"])
async def test_code_blocks_on_redis(name, capsys, tmp_path, monkeypatch, shared_server):
    monkeypatch.setenv("REDIS_URL", shared_server.url)
    await run_page(ROOT / "docs" / name, capsys, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
