"""The elements that a run holds, each until all that was made from it is dealt with."""

from collections.abc import Iterable

from aioflow._flow.pipeline.item import Loans, RunsLoan


class Ledger:
    def __init__(self) -> None:
        self._items: dict[RunsLoan, int] = {}
        """For each loan, oldest first, how many items still stand for it."""
        self._closed = False
        self.acknowledges_skipped = True
        """Whether an element is dealt with even if something that was made from it has failed."""

    def __len__(self) -> int:
        return len(self._items)

    def add(self, loans: Iterable[RunsLoan]) -> None:
        self._items.update(dict.fromkeys(loans, 1))
        if self._closed:
            self.close()

    def bundle(self, loans: Loans) -> Loans:
        """Return one loan in place of a batch's many, or each of its rows would carry them all."""
        if len(loans) < 2:
            return loans
        bundled = (_Bundle(self, loans),)
        self.add(bundled)
        return bundled

    def share(self, loans: Loans, items: int) -> None:
        """Note so many more items that were made from these."""
        for loan in loans:
            if loan in self._items:
                self._items[loan] += items

    def acknowledge(self, loans: Loans) -> None:
        """Note that an item was taken or filtered out."""
        for loan in loans:
            if self._items.get(loan) == 1:
                del self._items[loan]
                loan.acknowledge()
            elif loan in self._items:
                self._items[loan] -= 1

    def skip(self, loans: Loans) -> None:
        """Note that the run goes on without an item that has failed."""
        if self.acknowledges_skipped:
            self.acknowledge(loans)
        else:
            self.put_back(loans, None)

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


class _Bundle:
    def __init__(self, ledger: Ledger, loans: Loans) -> None:
        self._ledger, self._loans = ledger, loans
        self.failed_before = any(loan.failed_before for loan in loans)

    def acknowledge(self) -> None:
        self._ledger.acknowledge(self._loans)

    def put_back(self, failure: Exception | None = None) -> None:
        self._ledger.put_back(self._loans, failure)
