"""Every way in which the two back ends may differ. Nothing else in the machine excuses one.

The other rows of "What differs from one process" in docs/deployment.md are out of the machine's
reach: it has small values and plain keys, makes no `_nowait` call, takes one step at a time, and
looks at neither messages, `repr` nor `__cause__`.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from agreement.side import WAITING, Raised, Side
from agreement.steps import PAUSE, READS, WRITES, Step

_SHORT_READS = "lease", "dequeue_up_to", "take_many", "batches"
_KEYED_WRITES = "insert", "insert_many", "stage"
_ABOUT_DATA = "DeadlineExceededError", "InvalidArgumentError", "CancelledError", "KeyError"
"""What a read raises that waits for leased data, asks for a part that is gone, or is a lease."""


class Mismatch(NamedTuple):
    step: Step
    """The step after which it showed."""
    subject: Step | None
    """The step that made the call or the handle that shows it."""
    what: str
    here: Any
    there: Any


class Difference(NamedTuple):
    reason: str
    avoids: Callable[[Side, Step], bool] = lambda side, step: False
    """Picks steps that are not taken."""
    excuses: Callable[[Side, Mismatch], bool] = lambda side, mismatch: False
    """Picks mismatches that the run can go on with."""
    ends_run: Callable[[Side, Mismatch], bool] = lambda side, mismatch: False
    """Picks mismatches after which both sides are right, but in different states."""


def _writes_a_dead_letter(side, step):
    return step.method in WRITES and side.calls[step.on].step.method == "dead_letters"


def _mixes_ordered_keys(side, step):
    if step.method != "stage":
        return False
    opened = [call.step for call in side.calls.values()]
    keys = [each.args[0] for each in (*opened, step) if each.method == "stage" and each.args[0]]
    return any(each.options.get("ordered") for each in opened) and len(set(map(type, keys))) > 1


def _is_unreported_removal(side, seen):
    if seen.what != "on_expire" or not side.fates:
        return False
    return seen.step.method in ("delete", "reset", PAUSE) and set(seen.there) < set(seen.here)


def _stores_after_reset(side, step):
    stores = (
        step.method in ("member", "writer", "subscribe", "unsubscribe") or "error" in step.options
    )
    return stores and side.fate_of(step) == "reset"


def _shows_what_reset_left(side, seen):
    if seen.subject is None or side.fate_of(seen.subject) != "reset":
        return False
    if seen.what == "outcome":
        has_data = not isinstance(seen.here, Raised) or seen.here.kind in _ABOUT_DATA
        return seen.subject.method in (*READS, "discard") and has_data
    return seen.what != "is_closed"


def _counts_removed_rows(side, seen):
    if not (isinstance(seen.here, Raised) and isinstance(seen.there, Raised)):
        return False
    none_left = seen.here._replace(facts=seen.here.facts | {"enqueued": 0})
    return seen.what == "outcome" and bool(side.fate_of(seen.subject)) and seen.there == none_left


def _short_read_raced_writes(side, seen):
    if seen.what != "outcome" or seen.subject.method not in _SHORT_READS:
        return False
    both_read = not any(o == WAITING or isinstance(o, Raised) for o in (seen.here, seen.there))
    writes_waited = any(step.method in WRITES for step in side.waiting_before)
    return both_read and (writes_waited or _streams(side, seen.step))


def _streams(side, step):
    if step.method != "enqueue_many" or side.capacity is None:
        return False
    [batch] = step.args
    return len(batch["n"] if isinstance(batch, dict) else batch) > side.capacity


def _writes_passed_each_other(side, seen):
    """It takes two writes with a key in common, and a third that competes for the room."""
    writes = [step for step in side.waiting_before if step.method in _KEYED_WRITES]
    keys = Counter(key for step in writes for key in _keys_of(step))
    is_contested = len(writes) > 2 and max(keys.values()) > 1
    return (
        is_contested
        and seen.what == "outcome"
        and seen.subject in writes
        and WAITING in (seen.here, seen.there)
    )


def _repeat_raced_a_read(side, seen):
    is_unique = any(call.step.options.get("unique_by") for call in side.calls.values())
    methods = [step.method for step in side.waiting_before]
    is_race = sum(each in WRITES for each in methods) > 1 and any(each in READS for each in methods)
    if not (is_unique and is_race and seen.what == "statistics"):
        return False
    here, there = (re.findall(r"dropped=\d+", str(each)) for each in (seen.here, seen.there))
    return here != there


def _shows_what_a_subscription_left(side, seen):
    made = seen.subject and side.subscription_of(seen.subject)
    if made is None or (seen.subject is made and seen.what == "outcome"):
        return False
    if made.number in side.unsubscribed:
        both_ended = isinstance(seen.here, Raised) and isinstance(seen.there, Raised)
        return seen.what == "statistics" or both_ended or bool(side.fate_of(made))
    return "name" not in made.options and side.calls[made.number].task.done()


def _shares_arrays(side, seen):
    if seen.what != "outcome" or side.subscription_of(seen.subject) is None:
        return False
    return str(seen.here).replace("read-only", "writable") == str(seen.there)


def _keys_of(write):
    if write.method == "insert_many":
        return set(write.args[1])
    return {write.args[1 if write.method == "insert" else 0]}


DIFFERENCES = [
    Difference(
        'retries.md, of the dead letters: "If it is stored, you can only read it".',
        avoids=_writes_a_dead_letter,
    ),
    Difference(
        "deployment.md: mixed key types in an ordered map are refused in one process only.",
        avoids=_mixes_ordered_keys,
    ),
    Difference(
        'deployment.md: on Redis, `on_expire` is "called at most once". The keys of an object that '
        "is removed go unreported.",
        excuses=_is_unreported_removal,
    ),
    Difference(
        'cancellation.md: in one process, a reset "cancels, closes and forgets" an object, so old '
        'handles keep its state. deployment.md: on Redis it "cancels, closes and deletes" it.',
        avoids=_stores_after_reset,
        excuses=_shows_what_reset_left,
    ),
    Difference(
        'operating.md: `delete` "removes the object and its data", as a reset does on Redis. There '
        "the count of a streaming write's rows goes too, and `enqueued` is 0.",
        excuses=_counts_removed_rows,
    ),
    Difference(
        'queues.md: a read that may be short "takes whatever is there". deployment.md: on Redis, '
        "elements that are being read keep their room. So while writes go in one after another, "
        "such a read may get more in one process.",
        ends_run=_short_read_raced_writes,
    ),
    Difference(
        'barrier.md, staging-map.md: a write that fits "may pass" one that does not, and needs are '
        '"counted again as other parts arrive". One process wakes all the writes that fit at once, '
        "and Redis counts again after each.",
        ends_run=_writes_passed_each_other,
    ),
    Difference(
        'deployment.md: waiting writes go in one by one, so "a key may be read before or after its '
        'repeat comes".',
        ends_run=_repeat_raced_a_read,
    ),
    Difference(
        'topics.md: a stored one "that has ended is gone, with its backlog and counts".',
        excuses=_shows_what_a_subscription_left,
    ),
    Difference(
        'topics.md: in one process, "the subscribers share its arrays read-only".',
        excuses=_shares_arrays,
    ),
]


def is_avoided(side, step):
    return any(each.avoids(side, step) for each in DIFFERENCES)


def is_excused(side, mismatch):
    return any(each.excuses(side, mismatch) for each in DIFFERENCES)


def ends_run(side, mismatch):
    return any(each.ends_run(side, mismatch) for each in DIFFERENCES)
