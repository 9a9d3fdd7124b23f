"""The commands and MessagePack of `sqlite/lua/`, against a real Redis, on generated input."""

import math
import random
import re
import time

import msgpack
import pytest
from hypothesis import given, strategies as st
from servers import Server

from aioflow._sqlite.opening import prepare
from aioflow._stored import scripts
from aioflow._stored.sqlite import interpreter, location, schema, tables
from aioflow._stored.sqlite.database import Database

RUN_COMMANDS = """
local replies = {}
for i, command in ipairs(cmsgpack.unpack(ARGV[1])) do
  if command[1] == 'HSCAN' then
    local cursor, found = '0', {}
    repeat
      local page = redis.call('HSCAN', command[2], cursor, 'MATCH', command[3], 'COUNT', command[4])
      for _, item in ipairs(page[2]) do table.insert(found, item) end
      cursor = page[1]
    until cursor == '0'
    replies[i] = {found}
  else
    replies[i] = {(redis.call(unpack(command)))}
  end
end
return cmsgpack.pack(replies)
"""
ONLY_WRITE = {"HSET", "HDEL", "ZADD", "ZREM", "SADD", "SREM", "RPUSH", "LTRIM", "DEL", "UNLINK"}
FOR_PREVIEWS = {"COPY", "PEXPIRE", "STRLEN"}
"""A preview saves a round trip, so the scripts make none on SQLite."""
TESTED_ALONE = {"PERSIST", "SPUBLISH", "SRANDMEMBER", "TIME"}
SCORES = [0, 0, 0, 1, 2, -1e15, 0.1, 1798761600000.125, 2**53, math.inf]


class Script:
    """Runs Lua on the file, through one of two connections."""

    def __init__(self, path):
        where = location.from_path(str(path), "OFF")
        prepare(where, schema.LAYOUT, may_create=True)
        self.databases = [Database(where), Database(where)]

    def __call__(self, source, *arguments, connection=0, commits=True):
        database = self.databases[connection]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(interpreter, "_script_source", str.encode)
            database.begin()
            reply = database.run(source, b"", arguments)
        self.published = database.finish_scripts()
        database.commit() if commits else database.roll_back(disk_is_full=False)
        return reply


@pytest.fixture(scope="module")
def redis():
    with Server() as server:
        yield server.admin


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    script = Script(tmp_path_factory.mktemp("commands") / "commands.db")
    yield script
    for database in script.databases:
        database.sql.close()


def random_commands(rng, names, size):
    """Return every form of every command that the scripts use, each with a weight."""

    def text():
        number = rng.randrange(size)
        return [b"a:%d" % number, b"b\0\xff%d" % number, number, b"", b"\xc3\xa9"][number % 5]

    def value():
        return rng.choices([text(), 0.1, 2**53, b"v" * rng.randrange(300_000)], [40, 1, 1, 1])[0]

    def score():
        return rng.choice([rng.choice(SCORES), rng.randrange(size), b"%d" % rng.randrange(size)])

    hash_, counters, sorted_, set_, list_ = (rng.choice(each) for each in names)
    any_key = rng.choice([hash_, counters, sorted_, set_, list_])
    least = rng.choice([score(), b"-inf", b"(%d" % rng.randrange(size), b"(inf"])
    by_score = "ZRANGE", sorted_, least, rng.choice([score(), b"+inf"]), "BYSCORE"
    many = [each for _ in range(rng.randrange(1, size)) for each in (score(), text())]
    return [
        (["HSET", hash_, text(), value()], 6),
        (["HSET", hash_, *many], 1),
        (["HDEL", hash_, text(), *[text()] * rng.randrange(2)], 4),
        (["HGET", hash_, text()], 8),
        (["HEXISTS", hash_, text()], 2),
        (["HMGET", hash_, text(), text(), text()], 2),
        (["HINCRBY", counters, text(), rng.choice([-1, 1, 2**30])], 2),
        (["HGETALL", rng.choice([hash_, counters])], 0.5),
        (["HKEYS", hash_], 0.5),
        (["HSCAN", hash_, rng.choice(["*", "a:*", "a:1*"]), rng.choice([1, 7, 100])], 0.5),
        (["ZADD", sorted_, score(), text()], 10),
        (["ZADD", sorted_, *many], 1),
        (["ZADD", sorted_, *rng.choice([["GT"], ["XX", "GT"]]), score(), text()], 3),
        (["ZREM", sorted_, text()], 5),
        (["ZPOPMIN", sorted_], 15),
        (["ZSCORE", sorted_, text()], 3),
        (["ZRANGE", sorted_, *rng.choice([(0, 0), ("0", "0"), (0, 0, "WITHSCORES")])], 6),
        (["ZRANGE", sorted_, *rng.choice([(0, -1), (-1, -1)])], 1),
        ([*by_score, *rng.choice([(), ("LIMIT", 0, 3), ("LIMIT", 0, 1, "WITHSCORES")])], 2),
        (["SADD", set_, text()], 3),
        (["SREM", set_, text()], 2),
        (["SISMEMBER", set_, text()], 2),
        (["SMEMBERS", set_], 1),
        (["SCARD", set_], 1),
        (["RPUSH", list_, value()], 5),
        (["LRANGE", list_, 0, rng.choice([0, 2, 999])], 2),
        (["LTRIM", list_, rng.randrange(3), -1], 1),
        (["LPOP", list_, *rng.choice([(), (2,), (1000,)])], 1),
        (["EXISTS", any_key], 2),
        (["DEL", any_key], 0.1),
        (["UNLINK", any_key, list_], 0.1),
    ]


def comparable(command, reply):
    name = command[0]
    if name in ONLY_WRITE:
        return None
    [reply] = reply
    if name in ("HGETALL", "HSCAN"):
        return dict(zip(reply[::2], reply[1::2], strict=True))
    if name == "ZSCORE":
        return reply and float(reply)
    if reply and (name == "ZPOPMIN" or command[-1] == "WITHSCORES"):
        return reply[0], float(reply[1])  # Redis's versions print a number differently
    return sorted(reply) if name in ("HKEYS", "SMEMBERS") else reply


def packed(value):
    return msgpack.packb(value, use_bin_type=False)


def unpacked(data):
    return msgpack.unpackb(data, raw=True, strict_map_key=False)


@pytest.mark.parametrize("size", [4, 40, 900])
@pytest.mark.parametrize("seed", range(4))
def test_random_commands_answer_as_on_redis(redis, emulated, seed, size):
    """Between transactions, the other connection may write, or one may be rolled back."""
    rng, connection = random.Random(seed), 0
    names = [[b"%d %d %d %d" % (seed, size, kind, n) for n in range(2)] for kind in range(5)]

    def some_commands():
        kinds = [random_commands(rng, names, size) for _ in range(rng.choice([1, 2, 6]))]
        forms, weights = zip(*(each for kind in kinds for each in kind), strict=True)
        return rng.choices(forms, weights, k=rng.choice([1, 5, 30, 200]))

    for _ in range(60):
        connection ^= rng.random() < 0.2
        if rng.random() < 0.1:
            emulated(RUN_COMMANDS, packed(some_commands()), connection=connection, commits=False)
        commands = some_commands()
        ours = unpacked(emulated(RUN_COMMANDS, packed(commands), connection=connection))
        theirs = unpacked(redis.eval(RUN_COMMANDS, 0, packed(commands)))
        for command, mine, wanted in zip(commands, ours, theirs, strict=True):
            assert comparable(command, mine) == comparable(command, wanted), command[:6]


def test_a_long_run_of_pops_and_reads_outgrows_the_cache(redis, emulated):
    members = [b"%05d" % number * 200 for number in range(6000)]
    commands = [["ZADD", "long", number // 2, member] for number, member in enumerate(members)]
    commands += [["HSET", "long hash", number, member] for number, member in enumerate(members)]
    for number in range(len(members) + 1):
        commands += [["ZPOPMIN", "long"], ["HGET", "long hash", number]]
    ours = unpacked(emulated(RUN_COMMANDS, packed(commands)))
    theirs = unpacked(redis.eval(RUN_COMMANDS, 0, packed(commands)))
    assert list(map(comparable, commands, ours)) == list(map(comparable, commands, theirs))


def test_a_chunk_persists_once_and_can_be_unlinked(redis, emulated):
    redis.set("chunk", "data", px=600_000)
    database = emulated.databases[0]
    tables.put_chunks(database, [(b"chunk", b"data")])
    commands = packed([["PERSIST", "chunk"], ["PERSIST", "chunk"], ["PERSIST", "no chunk"]])
    assert emulated(RUN_COMMANDS, commands) == redis.eval(RUN_COMMANDS, 0, commands)
    for start, stop in [(0, 4), (1, 3), (2, 9), (7, 9)]:
        wanted = redis.getrange("chunk", start, stop - 1)
        assert tables.read_chunks(database, [(b"chunk", start, stop)]) == [wanted]
    emulated(RUN_COMMANDS, packed([["UNLINK", "chunk"]]))
    assert tables.chunk_lengths(database, [b"chunk"]) == [0]


def test_a_random_member_is_any_member(redis, emulated):
    commands = [["SRANDMEMBER", "few"], *(["SADD", "few", name] for name in "abc")]
    commands = packed(commands + [["SRANDMEMBER", "few"]] * 200)
    for replies in (emulated(RUN_COMMANDS, commands), redis.eval(RUN_COMMANDS, 0, commands)):
        first, _, _, _, *drawn = unpacked(replies)
        assert first == [False] and {name for [name] in drawn} == {b"a", b"b", b"c"}


def test_the_time_is_in_seconds_and_microseconds(redis, emulated):
    commands, began = packed([["TIME"]]), time.time()
    for replies in (emulated(RUN_COMMANDS, commands), redis.eval(RUN_COMMANDS, 0, commands)):
        [[(seconds, microseconds)]] = unpacked(replies)
        assert began - 0.001 <= int(seconds) + int(microseconds) / 1e6 <= time.time() + 0.001


def test_messages_are_published_in_order(emulated):
    emulated(RUN_COMMANDS, packed([["SPUBLISH", "a", b"\0\xff"], ["SPUBLISH", "b", ""]]))
    assert emulated.published == [(b"a", b"\0\xff"), (b"b", b"")]


def test_the_scripts_use_only_what_is_compared_here():
    code = "\n".join(map(scripts.source, [*scripts._TICK_PARTS, "open", "renew", "reset"]))
    calls = re.findall(r"(\S*) ?\b(?:R|redis\.p?call)\(\s*'(\w+)'", re.sub(r"--.*", "", code))
    generated = {command[0] for command, _ in random_commands(random.Random(0), [[b""]] * 5, 2)}
    assert {name for _, name in calls} == generated | TESTED_ALONE | FOR_PREVIEWS
    uses_the_reply = re.compile(r"(?:[-+*=(,{<>]|\b(?:and|or|not|if|while|return))$")
    assert [
        each for each in calls if each[1] in ONLY_WRITE and uses_the_reply.search(each[0])
    ] == []


SCALARS = (
    st.booleans()
    | st.integers(-(2**53), 2**53)  # the scripts keep larger ones as bytes
    | st.sampled_from([2**n + d for n in (5, 7, 8, 15, 16, 31, 32, 52) for d in (-1, 0)]).flatmap(
        lambda n: st.sampled_from([n, -n, -n - 1])
    )
    | st.floats()
    | st.binary()
    | st.sampled_from([31, 32, 255, 256, 65535, 65536]).map(bytes)
)
KEYS = st.binary(max_size=40) | st.integers(-1, 4) | st.just(0.5)
VALUES = st.recursive(
    SCALARS | st.sampled_from([15, 16, 65535, 65536]).map(lambda n: list(range(n))),
    lambda inner: st.lists(inner | st.none()) | st.dictionaries(KEYS, inner, max_size=20),
    max_leaves=12,
)


def canonical(value):
    """It tells 1 from 1.0 and True, and takes NaN for itself."""
    if isinstance(value, dict):
        return {repr(key): canonical(item) for key, item in value.items()}
    return list(map(canonical, value)) if isinstance(value, list) else repr(value)


@given(VALUES, VALUES)
@pytest.mark.slow
def test_messagepack_comes_back_as_from_redis(redis, emulated, first, second):
    script, data = (
        "return cmsgpack.pack({cmsgpack.unpack(ARGV[1])})",
        packed(first) + packed(second),
    )
    ours, theirs = emulated(script, data), redis.eval(script, 0, data)
    assert canonical(unpacked(ours)) == canonical(unpacked(theirs))


@pytest.mark.parametrize("size", [15, 16, 65535, 65536])
def test_so_does_a_large_map(redis, emulated, size):
    script = "return cmsgpack.pack(cmsgpack.unpack(ARGV[1]))"
    data = packed({b"%d" % number: number for number in range(size)})
    assert unpacked(emulated(script, data)) == unpacked(redis.eval(script, 0, data))


@given(st.integers(0, 2**53), st.binary())
def test_struct_packs_as_on_redis(redis, emulated, number, text):
    script = """
        local n, text = unpack(cmsgpack.unpack(ARGV[1]))
        return struct.pack('>BBI8c0', 0x92, 0xcf, n, text)
    """
    assert emulated(script, packed([number, text])) == redis.eval(script, 0, packed([number, text]))
