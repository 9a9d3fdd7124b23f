"""The servers behind one URL."""

from aioflow._base.errors import BackendError
from aioflow._stored.home import Home
from aioflow._stored.redis.connections import Address, Endpoint, disown
from aioflow._stored.redis.link import Link
from aioflow._stored.redis.replies import Refusal
from aioflow._stored.redis.subscriber import Subscriber


class Node:
    """One server, with at most three connections: for ticks, for payloads and for wake-ups."""

    def __init__(self, endpoint: Endpoint, home: Home) -> None:
        spawn, grace = home.spawn, home.grace
        self.endpoint, self.name = endpoint, endpoint.name
        self.control = Link(endpoint, spawn, max(1, grace / 3))
        self.bulk = Link(endpoint, spawn, max(1, grace))
        self.subscriber = Subscriber(endpoint, spawn, max(1, grace))

    def reconnect(self) -> None:
        self.control.outdated = self.bulk.outdated = True
        self.subscriber.reconnect()

    def refused(self, reply: Refusal) -> BackendError:
        if reply.code == "OOM":
            return self.full()
        return BackendError(f"{self.name} refused a command: {reply}")

    def full(self) -> BackendError:
        return BackendError(
            f"{self.name} is full (over its maxmemory), or evicted the upload; nothing was written"
        )


class Network:
    """One server, or the nodes of a cluster."""

    def __init__(self, url: str, wait: float, home: Home) -> None:
        self.home = home
        self.first_answer_by: float | None = home.loop.time() + wait
        """When to stop trying to connect. None once the server has answered."""
        self.cluster: list[Address] = []
        self.seed = Node(Endpoint(url), home)
        self._nodes = {self.seed.endpoint.address: self.seed}
        home.store_name = self.seed.name
        home.on_fork.append(self._disown)

    def node(self, address: Address) -> Node:
        seed = self.seed.endpoint
        address = address[0] or seed.address[0], address[1]
        if address not in self._nodes:
            self._nodes[address] = Node(Endpoint(seed.url, address), self.home)
        return self._nodes[address]

    def _disown(self) -> None:
        for node in self._nodes.values():
            for part in (node.control, node.bulk, node.subscriber):
                disown(part.connection)
