"""The elements that a run has borrowed, each until all that was made from it is dealt with."""

from typing import Any

from aioflow._flow.pipeline.item import Loans
from aioflow._waiting.seam import Loan


class Ledger:
    def __init__(self) -> None:
        self._items: dict[Loan[Any], int] = {}
        """For each loan, oldest first, how many items still stand for it."""
        self._closed = False

    def __len__(self) -> int:
        return len(self._items)

    def add(self, loans: list[Loan[Any]]) -> None:
        self._items.update(dict.fromkeys(loans, 1))
        if self._closed:
            self.close()

    def share(self, loans: Loans) -> None:
        """Note one more item that was made from these."""
        for loan in loans:
            if loan in self._items:
                self._items[loan] += 1

    def acknowledge(self, loans: Loans) -> None:
        """Note that an item was taken, skipped or filtered out."""
        for loan in loans:
            if self._items.get(loan) == 1:
                del self._items[loan]
                loan.acknowledge()
            elif loan in self._items:
                self._items[loan] -= 1

    def put_back(self, loans: Loans, failure: Exception | None) -> None:
        """Give them back now. With `failure`, that is a failed attempt."""
        for loan in loans:
            if self._items.pop(loan, None):
                loan.put_back(failure)

    def close(self) -> None:
        """Give back all that is left."""
        self._closed = True
        loans, self._items = self._items, {}
        for loan in loans:
            loan.put_back()
