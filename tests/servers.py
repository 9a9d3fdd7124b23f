"""Real Redis servers on loopback. AIOFLOW_TEST_SERVER names the program to run."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import tempfile
import time

import redis
from helpers import free_port, missing
from redis.backoff import NoBackoff
from redis.retry import Retry

LEASE_MS = 1000


def _until(condition):
    deadline = time.monotonic() + 30
    while True:
        with contextlib.suppress(redis.ConnectionError):
            if condition():
                return
        assert time.monotonic() < deadline, "the server did not come up"
        time.sleep(0.01)


class Server:
    def __init__(self, *options, password=None):
        name = os.environ.get("AIOFLOW_TEST_SERVER", "redis-server")
        self.program = shutil.which(name) or missing(f"{name} is not installed")
        self.options = [*options, *(["--requirepass", password] if password else [])]
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.admin = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )

    def start(self):
        command = [self.program, "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self.process = subprocess.Popen(
            list(map(str, command + self.options)), cwd=self.folder.name, stdout=subprocess.DEVNULL
        )
        _until(self.admin.ping)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def keys(self, pattern="*"):
        return self.admin.keys(pattern)

    def bytes_used(self, pattern="*"):
        return sum(self.admin.memory_usage(key, samples=0) or 0 for key in self.keys(pattern))

    def scripts_run(self):
        calls = self.admin.info("commandstats")
        return sum(calls.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("eval", "evalsha"))

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_):
        self.admin.close()
        self.kill()
        self.folder.cleanup()


class Cluster(contextlib.ExitStack):
    """Three masters, each with a third of the slots."""

    def __enter__(self):
        super().__enter__()
        buses = [free_port() for _ in range(3)]
        self.nodes = [
            self.enter_context(Server("--cluster-enabled", "yes", "--cluster-port", bus))
            for bus in buses
        ]
        self.url = self.nodes[0].url
        for n, node in enumerate(self.nodes):
            command = node.admin.execute_command
            command("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
            command("CLUSTER", "ADDSLOTSRANGE", 16384 * n // 3, 16384 * (n + 1) // 3 - 1)
        for node, bus in zip(self.nodes[1:], buses[1:], strict=True):
            self.nodes[0].admin.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        for node in self.nodes:
            _until(lambda n=node: b"state:ok" in n.admin.execute_command("CLUSTER", "INFO"))
        return self

    def keys(self, pattern="*"):
        return [key for node in self.nodes for key in node.keys(pattern)]

    def bytes_used(self, pattern="*"):
        return sum(node.bytes_used(pattern) for node in self.nodes)


class Proxy:
    """One address in front of a server. New connections go to `target`; open ones stay."""

    def __init__(self, target, rewrite=bytes):
        self.target, self._rewrite = target, rewrite
        self.replies_pass = asyncio.Event()
        self.replies_pass.set()
        self.reply_is_held = asyncio.Event()
        self._tasks = []

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        await self.cut_connections()

    async def cut_connections(self):
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self._tasks.append(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(to_client):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target.port)
            await asyncio.gather(
                self._pump(from_client, to_server), self._pump(from_server, to_client, replies=True)
            )

    async def _pump(self, reader, writer, replies=False):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                if replies and not self.replies_pass.is_set():
                    self.reply_is_held.set()
                    await self.replies_pass.wait()
                    self.reply_is_held.clear()
                writer.write(self._rewrite(data) if replies else data)
                await writer.drain()
