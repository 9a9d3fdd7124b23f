"""A barrier's waiting calls."""

from collections.abc import Hashable
from typing import Any

from aioflow._base.arguments import brief
from aioflow._memory.barrier.lines import WaitingInsert
from aioflow._memory.barrier.rules import BarrierRules
from aioflow._memory.loan import Borrowing, LocalLoan
from aioflow._objects.barrier import Taken, TakenBatch
from aioflow._waiting.counted_line import CountedRead
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import Caller


class Insert(WaitingInsert, Waiter[None]):
    rules: BarrierRules
    can_be_put_off = True

    def __init__(self, rules: BarrierRules, place: int, keys: list[Hashable], values: Any) -> None:
        self.rules, self.line = rules, rules.writers
        self.component, self.listed, self.values = place, keys, values

    def call(self) -> str:
        keys = brief(list(self.keys))
        return f"insert of component {self.component} for {keys}, with {self.want} new keys"

    def validate(self) -> None:
        self.rules.plan(self)

    def move(self) -> None:
        self.rules.insert(self.component, self.listed[0], self.values)


class InsertMany(Insert):
    def move(self) -> None:
        located = self.rules.locate(self.component, self.listed)
        self.rules.insert_many(self.component, located, self.values)


class Take(CountedRead[Taken]):
    rules: BarrierRules

    def __init__(self, rules: BarrierRules) -> None:
        self.rules, self.line = rules, rules.readers

    def call(self) -> str:
        return "take()"

    def move(self) -> Taken:
        return self.rules.take()


class TakeMany(CountedRead[TakenBatch]):
    rules: BarrierRules

    def __init__(
        self,
        rules: BarrierRules,
        count: int,
        small: bool,
        awaits_incomplete: bool,
        linger: float | None,
    ) -> None:
        self.rules, self.line = rules, rules.readers
        self.ask_for(count, small, linger)
        self.awaits_incomplete = awaits_incomplete

    def call(self) -> str:
        return f"take_many({self.want})"

    def validate(self) -> None:
        rules = self.rules
        if rules.closure.closed and not rules.within_reach(self.awaits_incomplete):
            raise rules.closure.ended_read(f"{self.call()} ({rules.state()})")

    def enlist(self, caller: Caller) -> None:
        if self.want:
            super().enlist(caller)
        else:  # an empty batch waits behind nobody
            self.rules.guard()
            self.validate()

    def move(self) -> TakenBatch:
        return self.rules.take_many(self.rows_to_take(self.rules.spare()))


class Borrow(Borrowing):
    rules: BarrierRules

    def borrow(self, rows: int) -> LocalLoan:
        rules, schema = self.rules, self.rules.schema
        borrowed, (indices, keys, blocks) = rules.borrow(rows, self.terms)
        loan = LocalLoan(rules, borrowed, rows, self.terms)
        if self.terms.rows:
            loan.value = TakenBatch(indices, keys, schema.pack(blocks))
        else:
            values = schema.own(schema.pack([block[0] for block in blocks]))
            loan.value = Taken(int(indices[0]), keys[0], values)
        return loan
