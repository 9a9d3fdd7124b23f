import asyncio
import os
import random
import re
import signal
import subprocess
import sys

import cluster_job
import crawler
import demo
import fan_in
import numpy as np
import pytest
from helpers import ROOT, eventually

import aioflow


def run_example(name, *args):
    command = [sys.executable, ROOT / "examples" / name, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.real_loops
async def test_demo_equals_a_sequential_search():
    lines = [line for _, line in demo.numbered_lines(demo.topics.items())]

    search = demo.Search(lines)
    report = await search.run("exeption handler")
    scores, numbers = zip(*sorted(search.scores, key=lambda pair: pair[1]), strict=True)
    assert numbers == tuple(range(len(lines))) and report.consumer.done == len(lines)
    expected = demo.similarity(demo.features(lines), demo.features(["exeption handler"]))
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert search.cancelled["requests"] > 0 and search.cancelled["scorers"] > 0


def test_demo_on_files(tmp_path):
    (tmp_path / "windows.txt").write_bytes("\ufeffcafé au lait\r\n\r\ntea\r\n".encode())
    (tmp_path / "empty.txt").touch()
    (tmp_path / "binary").write_bytes(b"\xff\xfe\xfa")
    found = run_example("demo.py", "Café au lait", tmp_path / "windows.txt", tmp_path / "empty.txt")
    assert f"1.000  {tmp_path / 'windows.txt'}:1  café au lait" in found.stdout
    assert "Lost       0 of 2 lines\nRepeated   0" in found.stdout and "100%" in found.stderr
    assert "0 of 0 lines" in run_example("demo.py", "x", tmp_path / "empty.txt").stdout
    for bad in ("binary", "absent"):
        refused = run_example("demo.py", "x", tmp_path / bad)
        assert refused.returncode == 2 and f"cannot read {tmp_path / bad}" in refused.stderr


def test_the_crash_demo_kills_a_worker_that_holds_orders_and_loses_none():
    run = run_example("demo_crash.py")
    assert (run.returncode, run.stderr) == (0, "")
    billed, held = re.search(r"after ([\d,]+) bills, with (\d+) in hand", run.stdout).groups()
    assert int(billed.replace(",", "")) < 2000 and int(held) > 0
    assert run.stdout.endswith("Billed     2,000 orders\nLost       0\nRepeated   0\n")


@pytest.mark.real_time
async def test_demo_ends_on_ctrl_c_without_a_traceback(tmp_path):
    (tmp_path / "long.txt").write_text("a line\n" * 200_000)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        ROOT / "examples/demo.py",
        "line",
        tmp_path / "long.txt",
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # the run may ignore it
    )
    await process.stderr.readuntil(b"consumer")  # its progress bar
    process.send_signal(signal.SIGINT)
    _, errors = await process.communicate()
    assert process.returncode == 130
    assert errors.endswith(b"Interrupted\n") and b"Traceback" not in errors


@pytest.mark.virtual_time
async def test_fan_in_accounts_for_every_order():
    complete, expired = await fan_in.join_orders(range(300), ttl_ms=600_000)
    assert sorted(row["order"] for row in complete) == [n for n in range(300) if n % 7]
    assert [(r.key, r.missing) for r in expired] == [(n, ("fraud",)) for n in range(0, 300, 7)]


@pytest.mark.virtual_time
def test_training_data_skips_the_corrupt_files_and_keeps_labels_with_their_images():
    result = run_example("training_data.py")
    *table, summary = result.stdout.splitlines()
    assert table[2].split()[:3] == ["decode", "495", "5"] and "bottleneck" in table[-1]
    brightness = [float(number) for number in summary.split("[")[1].strip("]").split()]
    assert brightness == pytest.approx([14.5 + 20 * label for label in range(10)], abs=1)
    assert "decode: 100%" in result.stderr and "Traceback" not in result.stderr


def test_example_suite_passes(pytester):
    pytester.runpytest_subprocess(ROOT / "examples" / "test_suite").assert_outcomes(passed=4)


@pytest.mark.mostly_slow(quick_one_in=3)
def test_cluster_job(url):
    result = run_example("cluster_job.py", *([url] if url else []))
    assert result.stdout.splitlines() == ["weights: 2.00 -3.00 0.50", "samples in: 3840, out: 3840"]


@pytest.mark.real_time
@pytest.mark.parametrize("victim", ["producer 0", "worker 1", "collector 0", "supervisor"])
@pytest.mark.slow
async def test_cluster_job_survives_kill_9(victim, own_store):
    command = sys.executable, ROOT / "examples/cluster_job.py", own_store.url, "--job", "job"
    job = await asyncio.create_subprocess_exec(
        *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    started = [(await job.stderr.readline()).decode().split(" is process ") for _ in range(6)]
    pids = {name: int(pid) for name, pid in started} | {"supervisor": job.pid}
    async with aioflow.connect(own_store.url, container="job") as backend:
        results = (await cluster_job.open_objects(backend))[2]

        async def under_way():
            return await results.size()

        await eventually(under_way)
        os.kill(pids[victim], signal.SIGKILL)
        output, errors = await job.communicate()
        if victim == "supervisor":
            assert await results.is_closed()
            output = subprocess.run(command, capture_output=True).stdout
        else:
            assert errors.decode().startswith(victim)  # it was restarted
    assert output.splitlines() == [b"weights: 2.00 -3.00 0.50", b"samples in: 3840, out: 3840"]


@pytest.fixture
def site(tmp_path):
    pages = {
        "index.html": [
            "a.html#top",
            "sub/b%20c.html",
            "gone.html",
            "https://example.org/x",
            "../out",
            "http://[malformed",
        ],
        "a.html": ["index.html", "binary.html"],
        "sub/b c.html": ["../a.html"],
    }
    (tmp_path / "sub").mkdir()
    (tmp_path / "binary.html").write_bytes(b"\xff\xfe")
    for name, links in pages.items():
        (tmp_path / name).write_text("".join(f'<a href="{link}">link</a>' for link in links))
    return tmp_path / "index.html"


def test_crawler(site):
    *broken, summary = run_example("crawler.py", site).stdout.splitlines()
    assert summary == "3 pages read, 2 broken, 0 left"
    assert any("gone.html failed 3 times: FileNotFoundError" in line for line in broken)


@pytest.mark.virtual_time
async def test_crawler_retries_a_flaky_page_and_says_what_a_stop_leaves(site, capsys):
    tried = set()

    async def flaky(page):
        await asyncio.sleep(1)
        if page not in tried:
            tried.add(page)
            raise OSError("try again")
        return await crawler.read(page)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(crawler.crawl(site, fetch=flaky), 2.5)
    assert capsys.readouterr().out == "1 pages read, 0 broken, 3 left\n"
    await crawler.crawl(site, fetch=flaky)
    assert capsys.readouterr().out.endswith("3 pages read, 2 broken, 0 left\n")
    aioflow.reset(f"crawl {site}")


@pytest.mark.real_time
@pytest.mark.slow
async def test_crawler_goes_on_after_kills_and_ends_by_itself(tmp_path, own_store):
    """Only one page leads to each, so a link that was lost would hide a part of the site."""
    pages, rng = 3000, random.Random(0)
    for n in range(pages):
        links = [rng.randrange(n + 1), *(each for each in (2 * n + 1, 2 * n + 2) if each < pages)]
        (tmp_path / f"{n}.html").write_text("".join(f'<a href="{to}.html"></a>' for to in links))
    start = tmp_path / "0.html"
    command = sys.executable, ROOT / "examples" / "crawler.py", start, own_store.url
    async with aioflow.connect(own_store.url, container=f"crawl {start}") as backend:
        for pages_read in range(1, pages // 2, 250):

            async def has_come_so_far(least=pages_read):
                return any(each.statistics.total_out >= least for each in await backend.list())

            process = await asyncio.create_subprocess_exec(*command)
            try:
                await eventually(has_come_so_far)
            finally:
                process.kill()
                await process.wait()
    assert (
        run_example("crawler.py", *command[2:]).stdout == f"{pages} pages read, 0 broken, 0 left\n"
    )


def test_sensor():
    recorded, last, counts = run_example("sensor.py").stdout.splitlines()
    assert recorded == "recorded 200 of 200 frames, in order: True" and last.endswith("frame 199")
    assert sum(int(word) for word in counts.split() if word.isdigit()) == 200


@pytest.mark.mostly_slow(quick_one_in=2)
def test_data_parallel_training_equals_one_process(own_store):
    lines = run_example("data_parallel.py", own_store.url).stdout.splitlines()
    assert len(lines) == 3 and all(float(line.split()[-1]) < 1e-12 for line in lines)


@pytest.mark.real_time
@pytest.mark.mostly_slow(quick_one_in=2)
async def test_data_parallel_training_stops_when_a_member_is_killed(own_store):
    command = [sys.executable, ROOT / "examples" / "data_parallel.py", own_store.url]
    options = {"stderr": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([*command, rank, "--steps=9999999"], **options) for rank in "012"]
    try:
        async with aioflow.connect(own_store.url, container="training") as backend:
            group = await backend.broadcast_group(3, "gradients")

            async def under_way():
                return (await group.statistics()).total_in > 5

            await eventually(under_way)
            workers[1].kill()
            async with group.member(1):  # this waits for the dead holder to be dropped
                pass
        for survivor in workers[::2]:
            assert "has lost its member 1: its holder died" in survivor.communicate(timeout=20)[1]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
