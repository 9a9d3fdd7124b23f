"""A map that keeps requests and replies aside must give what its plain path gives."""

import asyncio
import random

import pytest

import aioflow
from aioflow._memory.staging_map.replies import Replies
from aioflow._memory.staging_map.rules import MapRules
from aioflow._waiting.deadlines import Deadlines
from aioflow.testing import run, wait_until_idle

SETTINGS = {
    "plain": {},
    "capacity": {"capacity": 2},
    "expiry": {"ttl_ms": 2500},
    "two parts": {"dtypes": [object, object]},
}


async def story(settings, seed):
    """Make random calls, and cancel some just after a stage. Return all that could be seen."""
    rng, outcomes, snapshots, expired, tasks = random.Random(seed), {}, [], [], []
    staging = aioflow.StagingMap(**settings, on_expire=expired.append)

    async def logged(number, call):
        try:
            outcomes[number] = await call()
        except (aioflow.FlowError, asyncio.CancelledError) as error:
            outcomes[number] = type(error)

    async def stage_and_cancel(key, value):
        staging.stage_nowait(key, value)
        snapshots.append(staging.statistics_nowait())
        for task in rng.sample(tasks, len(tasks) // 2):
            task.cancel()

    for n in range(60):
        key, limit = rng.randrange(6), rng.choice([None, None, 0, 2500 + n / 7])
        value = (n, -n) if "dtypes" in settings else n
        calls = {
            lambda k=key, t=limit: staging.unstage(k, timeout_ms=t): 16,
            lambda k=key, v=value, t=limit: staging.stage(k, v, timeout_ms=t): 12,
            lambda k=key, v=value: stage_and_cancel(k, v): 3,
            lambda k=key, n=n: staging.stage(k, [n], indices=[n % 2]): 2,
            lambda k=key, t=limit: staging.peek(k, timeout_ms=t): 2,
            lambda t=limit: staging.unstage_no_key(timeout_ms=t): 2,
            lambda k=key: staging.discard(k): 1,
            staging.clear: 0.5,
            lambda n=n: staging.close(n % 2): 0.2,
        }
        [call] = rng.choices(list(calls), list(calls.values()))
        tasks.append(asyncio.create_task(logged(n, call)))
        if rng.random() < 0.4:
            await asyncio.sleep(1.01 + n / 1000)
            snapshots.append(staging.statistics_nowait())
    await wait_until_idle()
    return outcomes.copy(), snapshots, sorted(expired, key=repr)


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_run_without_the_fast_path_is_the_same(kind, monkeypatch):
    give, given = Replies.give, []
    monkeypatch.setattr(Replies, "give", lambda *args: given.append(give(*args)) or given[-1])
    with_it = [run(story(SETTINGS[kind], seed)) for seed in range(100)]
    assert sum(given) > 50
    monkeypatch.setattr(MapRules, "may_wait_aside", lambda *_: False)
    for seed, expected in enumerate(with_it):
        assert run(story(SETTINGS[kind], seed)) == expected, seed


@pytest.mark.parametrize("ttl_ms", [None, 60_000])
def test_a_reply_outlives_the_loop_of_its_reader(ttl_ms):
    staging, loop = aioflow.StagingMap(ttl_ms=ttl_ms), asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    readers = [loop.create_task(staging.unstage(key)) for key in ("first", "aside")]
    loop.run_until_complete(wait_until_idle())
    staging.stage_nowait("aside", "reply")
    loop.close()
    for reader in readers:
        reader.get_coro().close()  # as the garbage collector would
    assert run(staging.unstage("aside", timeout_ms=0)) == "reply"


async def test_a_read_that_is_refused_on_its_way_aside_raises_the_refusal(monkeypatch):
    staging = aioflow.StagingMap(ttl_ms=60_000)
    first = asyncio.create_task(staging.unstage("first"))
    await wait_until_idle()
    with monkeypatch.context() as patch:
        patch.setattr(Deadlines, "follow_loop", lambda _: False)  # its timer is in another thread
        with pytest.raises(RuntimeError, match="another thread"):
            await staging.unstage("second")
    await staging.stage("first", 1)
    assert await first == 1
