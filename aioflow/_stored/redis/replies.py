"""Redis's error replies, and what the client does about each."""

import enum
from typing import Any

from redis import exceptions


class Action(enum.Enum):
    """For all but `FAIL`, the server has refused the command before running any of it."""

    RETRY = "send it again, for up to a lease"
    RECONNECT = "the same, over new connections: the address may lead to another server by then"
    FOLLOW = "send it to the node that the reply names"
    REFUSE = "fail its calls now; the handle lives on"
    FAIL = "fail its calls, and the handle: a script may have run in part"


ACTIONS = {
    "ASK": Action.RETRY,  # its slot is migrating, and will be MOVED
    "TRYAGAIN": Action.RETRY,  # the same
    "CLUSTERDOWN": Action.RETRY,
    "BUSY": Action.RETRY,  # another script runs
    "LOADING": Action.RETRY,
    "MISCONF": Action.RETRY,  # it cannot write to its disk
    "NOREPLICAS": Action.RETRY,
    "READONLY": Action.RECONNECT,  # it has become a replica
    "MASTERDOWN": Action.RECONNECT,  # the same, and it has lost its primary
    "UNBLOCKED": Action.RECONNECT,  # it changed its role while the command waited
    "REDIRECT": Action.RECONNECT,  # Valkey's READONLY
    "NOAUTH": Action.RECONNECT,
    "WRONGPASS": Action.RECONNECT,
    "DENIED": Action.RECONNECT,  # protected mode, which also closes the connection
    "MOVED": Action.FOLLOW,
    "NOPERM": Action.REFUSE,
    "NOSCRIPT": Action.REFUSE,  # a session first sends the script's text
    "OOM": Action.REFUSE,  # a session first sends a script that may still read
    "CROSSSLOT": Action.FAIL,
    "WRONGTYPE": Action.FAIL,
    "ERR": Action.FAIL,
}
"""Redis's other codes answer commands that aioflow never sends. They, and unknown ones, fail."""
_TOO_MANY_CLIENTS = "ERR max number of clients"


class Refusal(exceptions.ResponseError):
    """An error reply, with its whole text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.code = text.partition(" ")[0]
        self.action = ACTIONS.get(self.code, Action.FAIL)
        if text.startswith(_TOO_MANY_CLIENTS):
            self.action = Action.RECONNECT

    def new_address(self) -> tuple[str, int]:
        host, _, port = str(self).rpartition(" ")[2].rpartition(":")
        return host, int(port)


def wants_credentials(error: Exception) -> bool:
    if isinstance(error, Refusal):
        return error.code in ("NOAUTH", "WRONGPASS") or str(error).startswith("ERR AUTH")
    return isinstance(error, exceptions.AuthenticationError)


def keeping_error_codes(parser: Any) -> Any:
    """Return a parser that gives a `Refusal`. redis-py's own classes differ by its version."""
    return type(parser.__name__, (parser,), {"parse_error": staticmethod(Refusal)})
