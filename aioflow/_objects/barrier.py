"""A barrier's arguments, results and refusals, which are the same on every back end."""

from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Generic, NamedTuple

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError, InvalidArgumentError, ResourceExhaustedError
from aioflow._base.variables import K, V
from aioflow._elements.casting import Array
from aioflow._elements.schema import Schema
from aioflow._objects.iteration import Readable, Reads
from aioflow._objects.leases import Borrowable, LoanTerms


class Taken(NamedTuple, Generic[K, V]):
    """A complete key, as `Barrier.take` gives it."""

    insertion_index: int
    """The number, from 0, of the call that brought the key."""
    key: K
    """The key."""
    values: V
    """Its components, as a tuple or a dict."""


class TakenBatch(NamedTuple, Generic[K]):
    """Complete keys, as `Barrier.take_many` gives them. `values` is a batch."""

    indices: Array
    """The insertion index of each key."""
    keys: list[K]
    """The keys, in order of first insertion."""
    values: Any
    """An array for each component, as a tuple or a dict."""


def barrier_schema(label: str, dtypes: Any, shapes: Any) -> Schema:
    schema = Schema(label, dtypes, shapes)
    if schema.single:
        raise InvalidArgumentError(
            f"{label}: dtypes must be a list, tuple or dict of components; got {brief(dtypes)}"
        )
    return schema


def check_parts(
    schema: Schema, component: int | str, keys: Iterable[Any], values: Any
) -> tuple[int, list[Any], Array]:
    """Check the arguments of `insert_many`."""
    place = schema.position(component)
    listed = arguments.keys(schema.label, keys)
    block = schema.components[place].check_many(values)
    if len(listed) != len(block):
        raise InvalidArgumentError(f"{schema.label}: {len(listed)} keys for {len(block)} values")
    return place, listed, block


def given_twice(schema: Schema, place: int, key: object) -> FlowError:
    return InvalidArgumentError(
        f"{schema.label}: component {schema.names[place]!r} of key {brief(key)} is given twice; "
        "nothing was inserted"
    )


def too_many_keys(label: str, count: int, capacity: float) -> FlowError:
    return ResourceExhaustedError(
        f"{label}: {count} new keys can never fit capacity={capacity}; insert smaller chunks"
    )


class ReadableBarrier(Readable[Taken[K, V]], Borrowable[Taken[K, V], TakenBatch[K]]):
    async def take(self, *, timeout_ms: float | None = None) -> Taken[K, V]:
        raise NotImplementedError

    async def _take_many(
        self,
        count: int,
        small: bool,
        awaits_incomplete: bool,
        linger: float | None,
        timeout: float | None,
    ) -> TakenBatch[K]:
        raise NotImplementedError

    async def take_many(
        self,
        num_elements: int,
        *,
        allow_small_batch: bool = False,
        wait_for_incomplete: bool = False,
        linger_ms: float | None = None,
        timeout_ms: float | None = None,
    ) -> TakenBatch[K]:
        """Wait for that many ready keys, then remove and return `(indices, keys, values)`.

        Once the barrier is closed, `allow_small_batch` takes what is ready; with
        `wait_for_incomplete`, it first waits for the incomplete keys. `linger_ms` implies
        `allow_small_batch`, and accepts fewer once that long has passed since the call first
        had a key, or when `timeout_ms` runs out with one there.

        Raises:
            OutOfRangeError: The barrier is closed and can never fill the batch.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout, linger = arguments.timeout(timeout_ms), arguments.linger(linger_ms)
        count = arguments.count("num_elements", num_elements)
        self._schema.require_shapes()
        small = bool(allow_small_batch) or linger is not None
        awaits_incomplete = not small or bool(wait_for_incomplete)
        return await self._take_many(count, small, awaits_incomplete, linger, timeout)

    def batches(self, n: int, *, linger_ms: float | None = None) -> AsyncIterator[TakenBatch[K]]:
        """Iterate over batches of up to `n` until every key, incomplete ones too, is taken."""
        terms = LoanTerms(self._batch_size(n, 1), arguments.linger(linger_ms))
        return Reads(
            self,
            lambda: self.take_many(
                n, allow_small_batch=True, wait_for_incomplete=True, linger_ms=linger_ms
            ),
            terms,
        )

    def _read_one(self) -> Coroutine[Any, Any, Taken[K, V]]:
        return self.take()
