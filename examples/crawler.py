"""Crawl a folder of linked HTML pages, and list the pages that cannot be read.

crawler.py FOLDER/index.html                      Ctrl-C stops it, and says what was left.
crawler.py FOLDER/index.html sqlite:///crawl.db   Kill this one, and start it again: it goes on.

The frontier is the whole state of the crawl. It accepts each page once, so there is no set of seen
pages, and a page leaves it only when all its links are in.
"""

import argparse
import asyncio
import contextlib
import math
import operator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aioflow

ATTEMPTS = 3


class Links(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.paths = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        with contextlib.suppress(ValueError):  # a malformed link leads nowhere
            url = urlsplit(dict(attributes).get("href") or "")
            if tag == "a" and url.path and not (url.scheme or url.netloc):
                self.paths.append(unquote(url.path))


async def read(page):
    return await asyncio.to_thread(page.read_text, encoding="utf-8")


async def crawl(start, url=None, fetch=read, workers=4):
    start = start.resolve()
    async with aioflow.connect(url, container=f"crawl {start}", lease_ms=2000) as backend:
        frontier = await backend.fifo_queue("frontier", unique_by=str, remember_ms=math.inf)
        broken = await backend.fifo_queue(
            "broken", unique_by=operator.itemgetter(0), remember_ms=math.inf
        )

        async def visit(name):
            page = Path(name)
            targets = [(page.parent / link).resolve() for link in Links(await fetch(page)).paths]
            return [str(target) for target in targets if target.is_relative_to(start.parent)]

        async def note_broken(name, error):
            await broken.enqueue((name, f"{type(error).__name__}: {error}"))

        await frontier.enqueue(str(start))  # after a restart, it is dropped as a repeat
        pages = aioflow.Pipeline(frontier).flat_map(
            visit, workers=workers, retries=ATTEMPTS - 1, retry_after_ms=100, on_error=note_broken
        )
        try:
            await pages.run(frontier, until_empty=True)
        finally:
            await report(frontier, broken)


async def report(frontier, broken):
    """List the broken pages that no earlier run has listed. The counts are of all runs."""
    while await broken.size():
        async with broken.lease() as (name, reason):
            print(f"{name} failed {ATTEMPTS} times: {reason}", flush=True)
    pages, failures = await frontier.statistics(), await broken.statistics()
    failed = failures.total_in - failures.dropped
    print(
        f"{pages.total_out - failed} pages read, {failed} broken, {pages.size + pages.leased} left"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Crawl a folder of linked HTML pages.")
    parser.add_argument(
        "start", type=Path, help="the first page; links out of its folder are skipped"
    )
    parser.add_argument("url", nargs="?", help="where to keep the frontier: SQLite or Redis")
    arguments = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(crawl(arguments.start, arguments.url))
