"""What the client asks of a server as a whole: whether it will do, its nodes, and its keys."""

from collections.abc import AsyncIterator

from aioflow._base.errors import BackendError
from aioflow._stored.client import keys
from aioflow._stored.client.scripts import script
from aioflow._stored.redis.jobs import Route
from aioflow._stored.redis.network import Network, Node

Owner = tuple[bytes, bytes | None]


async def check_server(route: Route) -> dict[str, str]:
    """Refuse a server that could lose data, and return its INFO."""
    [text] = await route.request((b"INFO",))
    lines = text.decode(errors="replace").splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    version, policy = info.get("redis_version", "7"), info.get("maxmemory_policy", "noeviction")
    if int(version.split(".")[0]) < 7:
        raise BackendError(f"{route.node.name} is version {version}; aioflow needs 7 or later")
    # A volatile policy evicts only keys that expire: uploads that no write has adopted yet.
    if policy != "noeviction" and not policy.startswith("volatile-"):
        raise BackendError(
            f"{route.node.name} has maxmemory-policy {policy}, which loses data; "
            "set noeviction or a volatile-* policy"
        )
    return info


async def find_nodes(network: Network) -> list[Node]:
    route = Route(network)
    if (await check_server(route)).get("cluster_enabled") != "1":
        return [network.seed]
    [slots] = await route.request((b"CLUSTER", b"SLOTS"))
    network.cluster = sorted({((each[2][0] or b"").decode(), each[2][1]) for each in slots})
    return [network.node(address) for address in network.cluster]


async def scan(route: Route, pattern: bytes) -> AsyncIterator[dict[Owner, list[bytes]]]:
    """Yield some of a node's keys at a time, by their prefix and incarnation."""
    cursor = None
    while cursor != b"0":
        command = b"SCAN", cursor or 0, b"MATCH", pattern, b"COUNT", 1000
        [(cursor, found)] = await route.request(command)
        groups: dict[Owner, list[bytes]] = {}
        for key in found:
            if owner := keys.parse(key):
                groups.setdefault(owner, []).append(key)
        yield groups


async def delete_container(network: Network, container: str) -> None:
    pattern = keys.container_pattern(container)
    for node in await find_nodes(network):
        async for groups in scan(Route(network, node), pattern):
            for prefix, incarnation in groups:
                if incarnation is None:
                    await Route(network, node).request(script("reset").command(prefix, b"reset"))
        await _sweep(network, node, pattern)


async def delete_object(network: Network, prefix: bytes) -> None:
    route = Route(network)
    await route.request(script("reset").command(prefix, b"deleted"))
    await _sweep(network, route.node, prefix + b"*")


async def _sweep(network: Network, node: Node, pattern: bytes) -> None:
    """Delete the keys of objects that no longer exist."""
    async for groups in scan(Route(network, node), pattern):
        for (prefix, incarnation), group in groups.items():
            route = Route(network, node)
            [current] = await route.request((b"HGET", prefix + b"meta", b"incarnation"))
            if incarnation not in (None, current):  # the name may have been opened afresh
                await route.request((b"UNLINK", *group))
