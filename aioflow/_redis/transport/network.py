"""Getting commands to the right server, and trying again when that fails.

Every command that goes through here is safe to repeat. The connections are redis-py's bare ones:
its client retries on its own, and loses a reply when its caller is cancelled. Here only
background tasks touch a socket, so a user's cancellation never does.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from contextvars import Context
from typing import Any

from redis import exceptions
from redis.asyncio.connection import Connection, parse_url

from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._redis.transport.watchdog import Silence, watchdog

Command = tuple[Any, ...]
Address = tuple[str, int]

_BROKEN = (exceptions.RedisError, OSError)
_PASSING = {"ASK", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "BUSY", "READONLY", "MISCONF"}


def error_code(reply: Any) -> str | None:
    return (reply.status_code or "ERR") if isinstance(reply, exceptions.ResponseError) else None


class Route:
    """Which node serves one object, as far as this client knows."""

    def __init__(self, node: "Node") -> None:
        self.node = node


class Job:
    """Commands that are sent together, and sent again until they are answered."""

    bulk = False
    failures = 0
    down_since = 0.0

    def __init__(self, route: Route) -> None:
        self.route = route

    def commands(self) -> Sequence[Command]:
        """Called once a connection is ready."""
        raise NotImplementedError

    def finish(self, replies: list[Any]) -> None:
        raise NotImplementedError

    def give_up(self, error: BackendError) -> bool:
        """Hear that the server has been away for a whole lease. Return whether to stop trying."""
        raise NotImplementedError

    def abort(self, error: BackendError) -> None:
        self.give_up(error)

    def submit(self) -> None:
        node = self.route.node
        (node.bulk if self.bulk else node.control).add(self)


class _Request(Job):
    bulk = True

    def __init__(self, route: Route, commands: Sequence[Command]) -> None:
        super().__init__(route)
        self._commands = commands
        self.future: asyncio.Future[list[Any]] = asyncio.Future()

    def commands(self) -> Sequence[Command]:
        return () if self.future.done() else self._commands

    def finish(self, replies: list[Any]) -> None:
        refusal = next(filter(error_code, replies), None)
        if refusal is not None:
            self.give_up(self.route.node.refused(refusal))
        elif not self.future.done():
            self.future.set_result(replies)

    def give_up(self, error: BackendError) -> bool:
        if not self.future.done():
            self.future.set_exception(error)
        return True


class _Link:
    """One connection, and the task that sends it everything that is queued, as one pipeline."""

    def __init__(self, node: "Node", patience: float) -> None:
        self._node, self._patience = node, patience
        self._jobs: list[Job] = []
        self._sent: list[Job] = []
        self._work = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        self._work.set()
        if self._task is None:
            self._task = self._node.network.spawn(self._run())

    async def _run(self) -> None:
        connection = self._node.connection()
        while True:
            try:
                async with watchdog(self._patience) as silence:
                    while True:
                        if not self._jobs:
                            await asyncio.sleep(0)  # the callers just answered may add more
                        await self._work.wait()
                        self._work.clear()
                        await self._exchange(connection, silence)
            except _BROKEN as error:
                jobs, self._sent = self._sent, []
                for job in jobs:
                    self._node.retry(job, error, silence.since())
            finally:
                await connection.disconnect(nowait=True)

    async def _exchange(self, connection: Connection, silence: Silence) -> None:
        self._sent, self._jobs = self._jobs, []
        silence.begin()
        if not connection.is_connected:
            await connection.connect()  # type: ignore[no-untyped-call]
        batches = [job.commands() for job in self._sent]
        packed = connection.pack_commands([each for batch in batches for each in batch])
        await connection.send_packed_command(packed, check_health=False)
        answers: list[list[Any]] = []
        for batch in batches:
            answers.append([await _reply(connection) for _ in batch])
            silence.begin()  # the server is alive, however long the whole pipeline takes
        silence.end()
        jobs, self._sent = self._sent, []
        for job, replies in zip(jobs, answers, strict=True):
            self._node.answer(job, replies)


async def _reply(connection: Connection) -> Any:
    try:
        return await connection.read_response()
    except exceptions.ResponseError as error:
        return error


class _Subscriber:
    """Listens on the channels of a node's objects.

    A listener gets each message, b"" once its subscription stands (it may have missed some), or
    None once that has ended, after which it must subscribe again.
    """

    def __init__(self, node: "Node") -> None:
        self._node = node
        self.listeners: dict[bytes, Callable[[bytes | None], None]] = {}
        self.trouble = ""
        self._changes: asyncio.Queue[Command] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def subscribe(self, channel: bytes, listener: Callable[[bytes | None], None]) -> None:
        self.listeners[channel] = listener
        self._changes.put_nowait((b"SSUBSCRIBE", channel))
        if self._task is None:
            self._task = self._node.network.spawn(self._run())

    def unsubscribe(self, channel: bytes) -> None:
        if self.listeners.pop(channel, None):
            self._changes.put_nowait((b"SUNSUBSCRIBE", channel))

    async def _run(self) -> None:
        connection = self._node.connection()
        try:
            async with asyncio.timeout(self._node.network.lease):
                await connection.connect()  # type: ignore[no-untyped-call]
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send(connection))
                while True:
                    event, channel, message = await connection.read_response()
                    if event == b"sunsubscribe":  # the slot has moved, unless this was asked for
                        self.listeners.pop(channel, lambda _: None)(None)
                    elif channel in self.listeners:
                        self.listeners[channel](message if event == b"smessage" else b"")
        except* _BROKEN as errors:
            self.trouble = str(errors.exceptions[0])
        finally:
            await connection.disconnect(nowait=True)
        await asyncio.sleep(0.05)  # so that a server that keeps refusing is not asked in a loop
        listeners, self.listeners = self.listeners, {}
        self._task, self._changes = None, asyncio.Queue()
        for listener in listeners.values():
            listener(None)

    async def _send(self, connection: Connection) -> None:
        while True:
            await connection.send_command(*await self._changes.get(), check_health=False)


class Node:
    """One server, with at most three connections: for ticks, for payloads and for wake-ups."""

    def __init__(self, network: "Network", address: Address | None) -> None:
        self.network = network
        self.options = dict(network.options)
        if address is not None:
            self.options["host"], self.options["port"] = address
        host, port = self.options.get("host", "localhost"), self.options.get("port", 6379)
        self.name = f"Redis at {self.options.get('path') or f'{host}:{port}'}"
        self.control = _Link(self, max(1, network.lease / 3))
        self.bulk = _Link(self, max(1, network.lease))
        self.subscriber = _Subscriber(self)

    def connection(self) -> Connection:
        options = dict(self.options)
        connection: Connection = options.pop("connection_class", Connection)(**options)
        return connection

    def refused(self, reply: Exception) -> BackendError:
        if error_code(reply) == "OOM":
            return self.full()
        return BackendError(f"{self.name} refused a command: {reply}")

    def full(self) -> BackendError:
        return BackendError(f"{self.name} is full (over its maxmemory); nothing was written")

    def answer(self, job: Job, replies: list[Any]) -> None:
        for reply in replies:
            code = error_code(reply)
            if code == "MOVED":
                job.route.node = self.network.node((reply.host, reply.port))
            if code == "MOVED" or code in _PASSING:
                self.retry(job, reply, asyncio.get_running_loop().time())
                return
        job.failures = 0
        try:
            job.finish(replies)
        except Exception as error:  # the link must live on for the other jobs
            job.abort(BackendError(f"{self.name} gave an answer that makes no sense: {error!r}"))

    def retry(self, job: Job, error: Exception, since: float) -> None:
        network, loop = self.network, asyncio.get_running_loop()
        if not job.failures:
            job.down_since = since
        job.failures += 1
        if not network.reached or (
            job.failures > 1 and loop.time() - job.down_since >= network.lease
        ):
            denied = isinstance(error, exceptions.AuthenticationError)
            what = "wants another password or user" if denied else "is unreachable"
            if job.give_up(BackendError(f"{self.name} {what}: {str(error) or 'no answer'}")):
                return
        if job.failures > 2 and not error_code(error) and network.cluster:
            # The node may have been replaced. Any other will say by which.
            job.route.node = network.node(network.cluster[job.failures % len(network.cluster)])
        loop.call_later(min(0.25, 0.002 * (2 ** min(job.failures - 1, 8) - 1)), job.submit)


class Network:
    """The servers behind one URL: one, or the nodes of a cluster."""

    def __init__(self, url: str, lease: float) -> None:
        self.lease = lease
        self.reached = False
        """Until the server has answered once, a failure is reported at once."""
        self.cluster: list[Address] = []
        self._nodes: dict[Address, Node] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._requests: set[_Request] = set()
        self._closed = False
        try:
            self.options: dict[str, Any] = {
                **parse_url(url),
                "protocol": 2,
                "decode_responses": False,
                "socket_timeout": None,  # redis-py's would swallow cancellations
                "socket_connect_timeout": None,
                "socket_read_size": 1 << 20,
                "driver_info": None,
            }
            self.seed = Node(self, None)
            self.seed.connection()
        except (ValueError, TypeError, exceptions.RedisError):
            # Their text may quote the password.
            raise InvalidArgumentError(
                "url must be None, or redis://[[user]:password@]host[:port][/db], rediss://... or "
                "unix://path, with special characters percent-encoded and only redis-py's options"
            ) from None

    def node(self, address: Address) -> Node:
        seed = self.options.get("host", "localhost"), self.options.get("port", 6379)
        address = address[0] or seed[0], address[1]
        if address == seed:
            return self.seed
        if address not in self._nodes:
            self._nodes[address] = Node(self, address)
        return self._nodes[address]

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work, name="aioflow redis", context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._closed:
            task.cancel()
        return task

    def disconnected(self) -> BackendError:
        return BackendError(f"the connect() block for {self.seed.name} has ended")

    async def request(self, route: Route, *commands: Command) -> list[Any]:
        """Return the replies to commands. Cancelling this leaves the connection as it is."""
        if self._closed:
            raise self.disconnected()
        request = _Request(route, commands)
        self._requests.add(request)
        request.submit()
        try:
            return await request.future
        finally:
            self._requests.discard(request)

    def send(self, route: Route, command: Command) -> None:
        """Send a command whose outcome does not matter."""

        async def quietly() -> None:
            with contextlib.suppress(BackendError):
                await self.request(route, command)

        if not self._closed:
            self.spawn(quietly())

    async def close(self) -> None:
        self._closed = True
        for request in self._requests:
            request.give_up(self.disconnected())
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
