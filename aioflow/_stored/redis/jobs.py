"""Getting commands to the right node, and trying again when that fails.

Every command that goes through here is safe to repeat.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._stored.redis.connections import Command
from aioflow._stored.redis.network import Network, Node
from aioflow._stored.redis.replies import Action, Refusal, wants_credentials

_LONGEST_PAUSE = 0.25
_TRIED_AGAIN = (Action.RETRY, Action.RECONNECT, Action.FOLLOW)


class Route:
    """Which node serves one object, as far as this client knows."""

    def __init__(self, network: Network, node: Node | None = None) -> None:
        self.network = network
        self.node = node or network.seed

    async def request(self, *commands: Command) -> list[Any]:
        """Return the replies to commands. Cancelling this leaves the connection as it is."""
        request = _Request(self, commands)
        request.submit()
        return await request.future

    def send(self, command: Command) -> None:
        """Send a command whose outcome does not matter."""

        async def quietly() -> None:
            with contextlib.suppress(BackendError):
                await self.request(command)

        if not self.network.home.closed:
            self.network.home.spawn(quietly())


class Job:
    """Commands that are sent together, and sent again until they are answered."""

    bulk = False
    failures = 0
    _down_since = 0.0

    def __init__(self, route: Route) -> None:
        self.route = route

    def commands(self) -> Sequence[Command]:
        """Called once a connection is ready."""
        raise NotImplementedError

    def finish(self, replies: list[Any]) -> None:
        raise NotImplementedError

    def postponed(self, replies: list[Any] | None) -> None:
        """Hear that this try has failed: with these replies, or with none."""

    def give_up(self, error: BackendError) -> bool:
        """Hear that the server has been away for a whole lease. Return whether to stop trying."""
        raise NotImplementedError

    def abort(self, error: BackendError) -> None:
        self.give_up(error)

    def submit(self) -> None:
        if self.route.network.home.closed:
            self.abort(self.route.network.home.disconnected())
        else:
            (self.route.node.bulk if self.bulk else self.route.node.control).add(self)

    def answered(self, replies: list[Any]) -> None:
        route = self.route
        for reply in replies:
            if isinstance(reply, Refusal) and reply.action in _TRIED_AGAIN:
                if reply.action is Action.FOLLOW:
                    route.node = route.network.node(reply.new_address())
                elif reply.action is Action.RECONNECT:
                    route.node.reconnect()
                self.postponed(replies)
                self._retry(reply, route.network.home.loop.time())
                return
        self.failures = 0
        try:
            self.finish(replies)
        except Exception as error:  # the link must live on for the other jobs
            name = route.node.name
            self.abort(BackendError(f"{name} gave an answer that makes no sense: {error!r}"))

    def unanswered(self, error: Exception, since: float) -> None:
        self.postponed(None)
        self._retry(error, since)

    def _retry(self, error: Exception, since: float) -> None:
        route, network = self.route, self.route.network
        if not self.failures:
            self._down_since = since
        self.failures += 1
        if network.home.closed:
            self.abort(network.home.disconnected())
            return
        if self._is_hopeless(error) and self.give_up(self._explain(error)):
            return
        lost = not isinstance(error, Refusal) or error.code == "CLUSTERDOWN"
        if self.failures > 2 and lost and network.cluster:
            # The node may have been replaced. Any other will say by which.
            route.node = network.node(network.cluster[self.failures % len(network.cluster)])
        pause = min(_LONGEST_PAUSE, 0.002 * (2 ** min(self.failures - 1, 8) - 1))
        network.home.loop.call_later(pause, self.submit)

    def _is_hopeless(self, error: Exception) -> bool:
        network = self.route.network
        now = network.home.loop.time()
        if network.first_answer_by is not None:
            return now >= network.first_answer_by or wants_credentials(error)
        return self.failures > 1 and now - self._down_since >= network.home.grace

    def _explain(self, error: Exception) -> BackendError:
        if wants_credentials(error):
            what = "wants another password or user"
        else:
            what = "refuses to serve" if isinstance(error, Refusal) else "is unreachable"
        return BackendError(f"{self.route.node.name} {what}: {str(error) or 'no answer'}")


class _Request(Job):
    bulk = True

    def __init__(self, route: Route, commands: Sequence[Command]) -> None:
        super().__init__(route)
        self._commands = commands
        self.future: asyncio.Future[list[Any]] = route.network.home.loop.create_future()

    def commands(self) -> Sequence[Command]:
        return () if self.future.done() else self._commands

    def finish(self, replies: list[Any]) -> None:
        refusal = next((reply for reply in replies if isinstance(reply, Refusal)), None)
        if refusal is not None:
            self.give_up(self.route.node.refused(refusal))
        elif not self.future.done():
            self.future.set_result(replies)

    def give_up(self, error: BackendError) -> bool:
        if not self.future.done():
            self.future.set_exception(error)
        return True
