"""Real Redis servers on loopback. AIOFLOW_TEST_SERVER names the program to run."""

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
            "127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0)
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
