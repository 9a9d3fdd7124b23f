"""A queue's script must give, and store, the same with its fast path as without."""

import random

import msgpack
import pytest

import aioflow
from aioflow._stored import scripts

pytestmark = pytest.mark.real_time
PLAIN = tuple(part for part in scripts._TICK_PARTS["FIFOQueue"] if part != "fast_path")


def any_calls(rng, granted):
    """Yield `(client, operations)` for random ticks. The caller adds each grant to `granted`."""
    for client in (b"a", b"b"):
        yield client, [{"op": "hello", "id": 0}]
    for tick in range(1, 150):
        client, calls = rng.choice([b"a", b"a", b"a", b"b"]), []
        while granted[client] and rng.random() < 0.7:
            target = granted[client].pop()
            confirm = {"op": "confirm", "id": 1000 + target, "target": target}
            calls.append(rng.choice([["ack", target], confirm]))
        for number in range(3 * tick, 3 * tick + rng.randrange(4)):
            rows, earlier = rng.choice([1, 1, 1, 3]), number - rng.randrange(1, 8)
            read = {"op": "dequeue", "id": number, "want": rows, "least": rows}
            write = {"op": "enqueue", "id": number, "rows": rows}
            choices = [
                (write | {"pieces": [[rows, b"%04d" % number * rows]], "now": True}, 10),
                (write | {"pieces": [[1, b"%04d" % number]] * rows, "now": tick % 9 > 0}, 2),
                (read | {"now": True}, 8),
                (read | {"now": tick % 9 > 0, "lease": True, "carried": tick % 2 > 0}, 2),
                (read | {"now": True, "lease": True}, 4),
                (["cancel", earlier], 2),
                (["cancel", earlier - 3, "it failed in an earlier tick"], 2),
                ({"op": "close", "id": number}, 0.03),
            ]
            calls += rng.choices(*zip(*choices, strict=True))
        yield client, calls


def early_acknowledgements(rng, granted):
    """A reader acknowledges grants that came with a wake-up, and so are still in its mail."""
    for client in (b"a", b"b"):
        yield client, [{"op": "hello", "id": 0}]
    for number in range(10, 200, 10):
        reads = range(number, number + rng.choice([1, 1, 2]))
        yield b"a", [{"op": "dequeue", "id": each, "want": 1, "least": 1} for each in reads]
        write = {"op": "enqueue", "rows": 1, "pieces": [[1, b"%04d" % number]], "now": True}
        yield b"b", [write | {"id": each} for each in reads]
        yield b"a", [["ack", each] for each in reads]


async def story(server, parts, operations, seed):
    rng, admin, seen, sent = random.Random(seed), server.admin, [], {b"a": 0, b"b": 0}
    admin.flushall()
    async with aioflow.connect(server.url) as backend:
        attempts = [2, None][seed % 2]
        queue = await backend.fifo_queue("q", rng.choice([6, None]), max_attempts=attempts)
        keys = queue._flow_storage.session.keys
    script, base = admin.script_load(scripts.joined(parts)), keys.prefix + keys.incarnation
    granted = {b"a": [], b"b": []}
    for client, calls in operations(rng, granted):
        sent[client] += 1
        head = keys.incarnation, client, sent[client], 600_000, False, 0
        packed = b"".join(msgpack.packb(each, use_bin_type=False) for each in (head, calls))
        reply = admin.evalsha(script, 1, keys.prefix + b"meta", packed)
        results, _, *rest, _ = msgpack.unpackb(reply, raw=True)
        granted[client] += [number for number, code, value in results if code == b"ok" and value]
        stored = admin.hmget(keys.prefix + b"meta", "state", "state2")
        state = msgpack.unpackb(stored[0] or stored[1])
        del state["last_tick"], state["reap_at"], state["noted_at"]
        seen.append((results, rest, state))
    return seen, admin.zrange(base + b":rows", 0, -1), sorted(admin.hkeys(base + b":calls"))


@pytest.mark.parametrize(
    ("operations", "seed"), [*((any_calls, seed) for seed in range(8)), (early_acknowledgements, 0)]
)
async def test_a_run_without_the_fast_path_is_the_same(server, operations, seed):
    with_it = await story(server, scripts._TICK_PARTS["FIFOQueue"], operations, seed)
    assert await story(server, PLAIN, operations, seed) == with_it
