"""Elements that a queue or a barrier has lent."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol


class Lender(Protocol):
    def acknowledge(self, lent: Any) -> None: ...
    def put_back(self, lent: Any, failure: Exception | None) -> None: ...
    def run_in_own_thread(self, step: Callable[[], None]) -> None: ...


class LocalLoan:
    def __init__(self, rules: Lender, lent: Any, value: Any) -> None:
        self._rules, self._lent, self.value = rules, lent, value

    def acknowledge(self) -> None:
        self._rules.run_in_own_thread(partial(self._rules.acknowledge, self._lent))

    def put_back(self, failure: Exception | None = None) -> None:
        self._rules.run_in_own_thread(partial(self._rules.put_back, self._lent, failure))
