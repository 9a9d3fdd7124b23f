"""A staging map's waiting calls."""

from collections.abc import Hashable, Sequence
from typing import Any

from aioflow._base.arguments import brief
from aioflow._memory.staging_map.replies import SoleRead
from aioflow._memory.staging_map.rules import MapRules, WaitingStage
from aioflow._memory.staging_map.store import Entry
from aioflow._waiting.keyed_lines import ANY_KEY, KeyedRead
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import NOT_YET, Caller


class Stage(WaitingStage, Waiter[None]):
    rules: MapRules
    can_be_put_off = True

    def __init__(self, rules: MapRules, entry: Entry) -> None:
        self.rules, self.line = rules, rules.writers
        self.entry = entry
        self.keys = (entry.key,)

    def call(self) -> str:
        return f"stage({brief(self.entry.key)}) of {self.want} bytes"

    def guard(self) -> None:
        """`validate` does that."""

    def validate(self) -> None:
        self.rules.can_put(self.entry)
        self.want, self.slot, self.urgent = self.rules.needs(self.entry)

    def move(self) -> None:
        self.rules.add(self.entry)


class Unstage(KeyedRead, Waiter[Any]):
    rules: MapRules

    def __init__(self, rules: MapRules, key: Hashable, places: Sequence[int]) -> None:
        self.rules = rules
        self.line = rules.readers
        self.key = key
        self.places = places

    def call(self) -> str:
        return f"unstage({brief(self.key)})"

    def guard(self) -> None:
        self.rules.guard_key(self.key)

    def move(self) -> Any:
        return self.rules.take(self.key, self.places)


class AwaitReply(SoleRead, Unstage):
    """An unstage of a whole value, which waits aside if it may."""

    def enlist(self, caller: Caller) -> Any:
        rules = self.rules
        self.reply = None
        self.is_aside = False
        if (
            caller.loop is not rules.loop
            or not caller.may_wait
            or not rules.may_wait_aside(self.key)
        ):
            return super().enlist(caller)
        self.caller = caller
        self.is_aside = True
        rules.replies.reads[self.key] = self
        return NOT_YET

    def ready(self) -> bool:
        return self.reply is not None if self.is_aside else super().ready()

    def commit(self) -> Any:
        rules, reply = self.rules, self.reply
        if reply is None or not self.is_aside:
            return super().commit()
        rules.replies.remove(self)
        rules.total_out += 1
        return rules.settings.whole(reply.parts)

    def last_chance(self) -> None:
        if self.is_aside:
            self.rules.take_in(self)
        super().last_chance()

    def withdraw(self) -> None:
        if self.is_aside:
            self.rules.take_in(self)
        super().withdraw()


class Peek(Unstage):
    shares = True

    def call(self) -> str:
        return f"peek({brief(self.key)})"

    def move(self) -> Any:
        return self.rules.view(self.key, self.places)


class UnstageNoKey(KeyedRead, Waiter[tuple[Any, Any]]):
    rules: MapRules

    def __init__(self, rules: MapRules, places: Sequence[int]) -> None:
        self.rules, self.line = rules, rules.readers
        self.key, self.places = ANY_KEY, places

    def call(self) -> str:
        return "unstage_no_key()"

    def move(self) -> tuple[Any, Any]:
        key = self.rules.best_key(self.claim)
        return key, self.rules.take(key, self.places)
