"""The subcommands, and how their failures end."""

import asyncio
import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

import click

from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError
from aioflow._cli import exporting, output
from aioflow._elements.user_types import UserTypes
from aioflow._objects.backend import ObjectInfo
from aioflow._stored.backend import ClientBlock, StoredBackend
from aioflow._stored.catalog import QUEUES, Catalog, Record
from aioflow._stored.holders import Holder, holders_of
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.peeking import Peek
from aioflow._stored.subscriptions import SubscriptionRecord
from aioflow._stored.urls import store_maker

_GRACE_SECONDS = 5
_CUT_PASSWORD = re.compile(r"rediss?://[^/?#]*[/?#][^=]*@")


class Container(NamedTuple):
    backend: StoredBackend
    catalog: Catalog


def _where(command: Callable[..., Any]) -> Callable[..., Any]:
    """These options may stand before the subcommand, or after it."""
    url = click.option("--url", help="sqlite:///FILE, or a Redis URL. By default, REDIS_URL.")
    container = click.option("--container", help="The container. By default, the unnamed one.")
    return url(container(command))


_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_of_a_subscription = click.option("--subscription", help="For a topic: a subscription's name.")


@click.group()
@click.version_option(package_name="aioflow")
@_where
def cli(url: str | None, container: str | None) -> None:
    """Look at, and repair, aioflow's objects in a SQLite file or on Redis."""


def _command(body: Callable[..., Awaitable[None]]) -> click.Command:
    async def connected(url: str, container: str, options: dict[str, Any]) -> None:
        store = store_maker(url, may_create=False)
        client = ClientBlock(store, container, _GRACE_SECONDS, None, UserTypes())
        async with client as backend:
            await body(Container(backend, client.catalog), **options)

    @functools.wraps(body)
    def command(url: str | None, container: str | None, **options: object) -> None:
        before = click.get_current_context().find_root().params
        url = url or before["url"] or os.environ.get("REDIS_URL")
        if not url:
            raise click.UsageError("give --url, or set REDIS_URL")
        if _CUT_PASSWORD.match(url.strip()):  # a part of it would be taken for the host, and shown
            raise click.UsageError("in the URL's password, write / as %2F, ? as %3F and # as %23")
        asyncio.run(connected(url, container or before["container"] or "", options))

    return cli.command()(_where(command))


@_command
@_as_json
async def ls(stored: Container, as_json: bool) -> None:
    """List the objects of a container."""
    catalog, objects, rows = stored.catalog, [], []
    for record in await catalog.records():
        info, oldest = record.info(), await catalog.oldest_seconds(record)
        subscriptions = await catalog.subscriptions(record)
        objects.append(output.fields_of(info) | {"oldest_seconds": oldest})
        if info.kind == "Topic":
            objects[-1]["subscriptions"] = list(map(output.subscription_fields, subscriptions))
        rows.append([*output.summary(info), info.statistics.delayed, output.whole_seconds(oldest)])
        for each in subscriptions:
            summary = output.summary(output.subscription_info(record, each))
            rows.append([*summary, each.statistics.delayed, None])
    if as_json:
        click.echo(output.as_json(objects))
        return
    click.echo(output.table([*output.COLUMNS, "delayed", "oldest"], rows))


@_command
@click.argument("name")
@_of_a_subscription
@_as_json
async def holders(stored: Container, name: str, subscription: str | None, as_json: bool) -> None:
    """List the clients that hold an object's elements, how many, and for how many seconds."""
    record, part = await _find(stored, name, subscription)
    _require_kind(record, "leases", *QUEUES, "Barrier", "Topic")
    found = await holders_of(stored.catalog.connect(), record.keys, part and part.id)
    if as_json:
        click.echo(output.as_json([each._asdict() for each in found]))
        return
    rows = [[each.client, each.elements, output.whole_seconds(each.seconds)] for each in found]
    click.echo(output.table(Holder._fields, rows) if rows else "nobody")


@_command
@click.option("--port", type=click.IntRange(0, 65_535), required=True, help="With 0, a free one.")
@click.option("--host", default="127.0.0.1", help="The address to listen on. By default, loopback.")
async def export(stored: Container, port: int, host: str) -> None:
    """Serve the statistics of a container's objects to Prometheus, until Ctrl-C."""
    await exporting.serve(stored.catalog, host, port)


@_command
@click.argument("names", nargs=-1)
@click.option("--interval", type=click.FloatRange(0.05, 86_400), default=1.0, help="In seconds.")
@click.option("--count", type=click.IntRange(min=1), help="Stop after this many tables.")
async def watch(stored: Container, names: list[str], interval: float, count: int | None) -> None:
    """Show all objects, or those named, with their rates, until Ctrl-C."""
    earlier: dict[ObjectKeys, ObjectInfo] = {}
    then = time.monotonic()
    for number in itertools.islice(itertools.count(), count):
        await asyncio.sleep(interval if number else 0)
        catalog = stored.catalog
        named = [await catalog.brought_up_to_date(await catalog.find(name)) for name in names]
        records = named or await catalog.records()
        now, infos = time.monotonic(), {}
        for record in records:
            infos[record.keys] = record.info()
            for each in await catalog.subscriptions(record):
                infos[each.keys] = output.subscription_info(record, each)
        rows = [
            [*output.summary(info), *_rates(earlier.get(keys), info, now - then)]
            for keys, info in infos.items()
        ]
        click.clear()
        click.echo(output.table([*output.COLUMNS, "in/s", "out/s"], rows) + "\n")
        earlier, then = infos, now


def _rates(earlier: ObjectInfo | None, info: ObjectInfo, seconds: float) -> list[str | None]:
    if earlier is None:
        return [None, None]
    old, new = earlier.statistics, info.statistics
    moved = new.total_in - old.total_in, new.total_out - old.total_out
    return [f"{count / seconds:.1f}" for count in moved]


@_command
@click.argument("name")
@click.option("-n", "--limit", type=click.IntRange(min=1), default=10, help="How many to show.")
@click.option("--dead", is_flag=True, help="Show a queue's dead letters.")
@click.option("--incomplete", is_flag=True, help="Show the keys that lack a part.")
@_of_a_subscription
@_as_json
async def peek(
    stored: Container,
    name: str,
    limit: int,
    dead: bool,
    incomplete: bool,
    subscription: str | None,
    as_json: bool,
) -> None:
    """Show an object's first elements, and leave them there."""
    record, part = await _find(stored, name, subscription, needs_elements=True)
    _require_kind(record, "elements to show", *QUEUES, "Barrier", "StagingMap", "Topic")
    look = Peek(stored.catalog, record, part)
    found = look.elements(limit)
    if dead:
        _require_kind(record, "dead letters", *QUEUES, "Topic")
        found = look.dead_letters(limit)
    if incomplete:
        _require_kind(record, "incomplete keys", "Barrier", "StagingMap")
        found = look.entries(complete=False)
    rows = []
    async with aclosing(found):
        async for row in found:
            rows.append(row)
            if len(rows) == limit:
                break
    headers = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[output.shown(row[h]) if h in row else None for h in headers] for row in rows]
    click.echo(output.as_json(rows) if as_json else output.table(headers, cells) or "nothing")


async def _find(
    stored: Container, name: str, subscription: str | None, needs_elements: bool = False
) -> tuple[Record, SubscriptionRecord | None]:
    record = await stored.catalog.find(name)
    if subscription is None:
        if needs_elements and record.keys.kind == "Topic":
            raise click.UsageError(f"{brief(name)} is a topic: give --subscription")
        return record, None
    _require_kind(record, "subscriptions", "Topic")
    for each in await stored.catalog.subscriptions(record):
        if each.name == subscription:
            return record, each
    raise click.ClickException(f"Topic {brief(name)} has no subscription {brief(subscription)}")


def _require_kind(record: Record, what: str, *kinds: str) -> None:
    if record.keys.kind not in kinds:
        raise click.ClickException(f"{record.keys.kind} {brief(record.shared_name)} has no {what}")


@_command
@click.argument("name")
@_of_a_subscription
async def requeue(stored: Container, name: str, subscription: str | None) -> None:
    """Move the dead letters of a queue or a subscription to its back, with fresh attempts."""
    record, part = await _find(stored, name, subscription, needs_elements=True)
    _require_kind(record, "dead letters", *QUEUES, "Topic")
    front = await stored.backend.open(name)
    request = {"op": "requeue"} | ({} if part is None else {"subscription": part.id})
    total, most = 0, await Peek(stored.catalog, record, part).count_dead_letters()
    while moved := await front._flow_storage.change({**request, "rows": most - total}):
        total += moved
    click.echo(f"requeued {total}")


@_command
@click.argument("name")
@_of_a_subscription
@click.option("--yes", is_flag=True, help="Even if it holds data.")
async def delete(stored: Container, name: str, subscription: str | None, yes: bool) -> None:
    """Remove an object and its data, whose clients get BrokenError; or one subscription."""
    record, part = await _find(stored, name, subscription)
    what = name if subscription is None else f"{name}/{subscription}"
    if not yes and await _holds_data(stored.catalog, record, part):
        raise click.ClickException(f"{brief(what)} holds data: add --yes to delete it")
    if subscription is None:
        await stored.backend.delete(name)
    else:
        await (await stored.backend.open(name)).unsubscribe(subscription)
    click.echo(output.escaped(f"deleted {what}"))


async def _holds_data(catalog: Catalog, record: Record, part: SubscriptionRecord | None) -> bool:
    counts = "size", "held", "retrying", "incomplete", "writers"
    if any(map((part or record).state.get, counts)) or (part and part.unseen):
        return True
    if part or record.keys.kind in QUEUES:
        return bool(await Peek(catalog, record, part).count_dead_letters())
    for each in await catalog.subscriptions(record):
        if await _holds_data(catalog, record, each):
            return True
    return False


def run() -> None:
    sys.set_int_max_str_digits(0)  # a stored int may have any length
    try:
        cli(sys.argv[1:] or ["--help"], prog_name="aioflow", standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        click.echo(output.error_line(error.format_message()), err=True)
        sys.exit(error.exit_code)
    except (FlowError, ModuleNotFoundError) as error:
        sys.exit(output.error_line(str(error)))
