"""Crawl a folder of linked HTML pages, and list the pages that cannot be read.

crawler.py FOLDER/index.html        Ctrl-C stops it, and says what was left.
"""

import argparse
import asyncio
import contextlib
import signal
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aioflow


class Links(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.paths = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        url = urlsplit(dict(attributes).get("href") or "")
        if tag == "a" and url.path and not (url.scheme or url.netloc):
            self.paths.append(unquote(url.path))


async def read(page):
    return await asyncio.to_thread(page.read_text, encoding="utf-8")


async def crawl(start, stop, fetch=read, workers=4):
    """Return the pages that were read, the dead letters, and how many pages are left."""
    start = start.resolve()
    frontier = aioflow.FIFOQueue(max_attempts=3, retry_after_ms=100, name="frontier")
    seen, visited, broken = {start}, [], []

    async def visit(page):
        for link in Links(await fetch(page)).paths:
            target = (page.parent / link).resolve()
            if target.is_relative_to(start.parent) and target not in seen:
                seen.add(target)
                frontier.enqueue_nowait(target)
        visited.append(page)

    async def work():
        while not frontier.closed:
            # A page that fails has gone back to the frontier, or to its dead letters.
            with contextlib.suppress(OSError, ValueError, aioflow.OutOfRangeError):
                async with frontier.lease() as page:
                    await visit(page)

    async def close_when_done():
        await frontier.join()
        await frontier.close()

    await frontier.enqueue(start)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job()) for job in [work] * workers + [close_when_done]]
        with contextlib.suppress(aioflow.OutOfRangeError):  # the dead letters end with the frontier
            while (event := await aioflow.select(frontier.dead_letters, stop))[0] is not stop:
                broken.append(event[1])
        for task in tasks:
            task.cancel()
    return visited, broken, len(seen) - len(visited) - len(broken)


async def main(start):
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(stop.set))
    visited, broken, left = await crawl(start, stop)
    for letter in broken:
        print(f"{letter.value} failed {letter.attempts} times: {letter.reason}")
    print(f"{len(visited)} pages read, {len(broken)} broken, {left} left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Crawl a folder of linked HTML pages.")
    parser.add_argument(
        "start", type=Path, help="the first page; links out of its folder are skipped"
    )
    asyncio.run(main(parser.parse_args().start))
