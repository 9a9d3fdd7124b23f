"""What a client and the scripts say to each other."""

import enum
from typing import Any, Literal, NamedTuple, TypedDict


class Request(TypedDict, total=False):
    """A new call. `lua/` has a function in `ops` for each `op`."""

    op: Literal[
        "hello",
        "leave",
        "statistics",
        "close",
        "confirm",
        "set_phase",
        "begin_writer",
        "finish_writer",
        "enqueue",
        "dequeue",
        "insert",
        "take",
        "stage",
        "read",
        "discard",
        "clear",
        "join",
        "update",
        "give_back",
        "member",
        "resize",
        "requeue",
        "subscribe",
        "unsubscribe",
    ]
    id: int
    now: bool
    """Its time is up: it may not wait."""
    target: int
    """The id of the earlier call that it is about."""
    cursor: bytes
    """How far the last slice of it got."""
    format: int
    """The oldest stored format that can hold its values."""
    capacity: int | Literal[False]
    # Greeting and closing
    restarted: bool
    listens: bool
    client_name: bytes
    cancel: bool
    reason: bytes
    of: int
    writer: bytes
    # A write's payload
    pieces: list[Any]
    blob: bytes
    blobs: list[Any]
    """In place of `blob` and `bytes`, a pair for each of several."""
    bytes: int
    rows: int
    some: bool
    """Write the rows that fit, one piece each, or else wait to write the first."""
    over_capacity: bool
    """Write them all at once, whatever the room and whoever waits."""
    delay: float
    priorities: list[bytes]
    # Reads of a number of rows
    want: int
    least: int
    small: bool
    patient: bool
    shares: bool
    """It leaves other waiting readers their share."""
    lease: bool
    max_hold: float
    """With this, the verdict is `[when it was granted, the grant]`."""
    carried: bool
    flushes: bool
    unawaited: bool
    isolates: bool
    phase: str
    linger: float
    # Barriers, maps and unique queues. Components and places count from 1.
    key: Any
    keys: list[Any]
    component: int
    places: list[int]
    sizes: list[int]
    peek: bool
    # Topics
    subscription: int
    """The id of the subscription that it is for."""
    letters: bool
    """It is for that subscription's dead letters."""
    subscription_name: bytes
    state: dict[str, object]
    settings: str
    # Broadcasts
    sends: bool
    facts: dict[Any, Any]
    hint: Any
    host: str | Literal[False]
    segment: str
    mapped: Any
    operation: str
    rank: int
    seat: int
    """The id of the call by which the caller holds its rank."""
    after_0_2: bool
    """Set by a member that can reduce by slices, and rounds as releases after 0.2 do."""
    slices_of: int
    """The committed round of which the caller brings a reduced slice."""


class FollowUp(enum.StrEnum):
    """What a client can say about an earlier call."""

    ACKNOWLEDGE = "ack"
    CANCEL = "cancel"
    EXPIRE = "expire"


class Code(enum.Enum):
    OK = b"ok"
    # Not yet a verdict
    NOTICE = b"notice"
    AGAIN = b"again"
    """The call has done one slice of its work."""
    # Refusals. Their value is `[detail, the reason of the close, statistics]`.
    LATE = b"late"
    WITHDRAWN = b"withdrawn"
    CLOSED = b"closed"
    CANCELLED = b"cancelled"
    END = b"end"
    FULL = b"full"
    TWICE = b"twice"
    LARGE = b"large"
    TAKEN = b"taken"
    ROUND = b"round"
    COUNT = b"count"
    DRY = b"dry"
    LOST = b"lost"
    # The client's own
    ERROR = b"error"
    """Its value is the exception."""
    SILENT = b"silent"
    RESET = b"reset"
    DELETED = b"deleted"


CODES = {code.value: code for code in Code}


class Verdict(NamedTuple):
    code: Code
    value: Any = None


class Answer(NamedTuple):
    """The reply to a tick."""

    results: list[list[Any]]
    """Each is `[id, code, value]`. A negative id is that of an expiry report."""
    due_ms: int
    preview: bytes | Literal[False]
    closed: bool
    reason: bytes | Literal[False]
    has_keys: bool
    store_time: float


class Rejection(enum.IntEnum):
    """The reply to a tick that was not applied."""

    GONE = 1
    UNKNOWN_CLIENT = 2
    FORGOTTEN_TICKS = 3
