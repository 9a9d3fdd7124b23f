"""Replays a recorded scenario over several clients of a store."""

import itertools

from replay import replay, settings_of

from aioflow.testing import wait_until_idle

OPENERS = {
    "fifo": "fifo_queue",
    "barrier": "barrier",
    "map": "staging_map",
    "ordered_map": "staging_map",
}


class Alternating:
    """Makes each call through the next client."""

    def __init__(self, handles):
        self._handles = itertools.cycle(handles)

    def __getattr__(self, name):
        return getattr(next(self._handles), name)


async def replay_on(backends, scenario):
    settings, name = settings_of(scenario), scenario["id"]
    handles = [
        await getattr(backend, OPENERS[scenario["kind"]])(name, **settings)
        if scenario["kind"] in OPENERS
        else await backend.broadcast_group(group_key=name, **settings)
        for backend in backends
    ]

    async def settle():
        """A round trip delivers what is owed in both directions. Stop once one changes nothing."""
        before, after = None, []
        while before != after:
            before, after = after, []
            for handle in handles * 2:
                await wait_until_idle()
                after.append(await handle.statistics())
        await wait_until_idle()

    await replay(scenario, Alternating(handles), settle)
