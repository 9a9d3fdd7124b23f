"""What becomes of an element whose lease fails: retries, and dead letters."""

import itertools
from collections.abc import Sequence

from aioflow._base.closing import reason_of
from aioflow._memory.queue.buffers import Borrowed, Buffer
from aioflow._memory.queue.delays import DelayRules
from aioflow._memory.queue.entries import Entry
from aioflow._memory.queue.rules import QueueRules
from aioflow._objects.queue import DeadLetter
from aioflow._objects.queue_settings import QueueSettings
from aioflow._waiting.seam import LoanTerms


class RetryRules(DelayRules):
    letters: QueueRules | None = None
    """Its dead letters, once it needs them."""

    def __init__(self, settings: QueueSettings, buffer: Buffer) -> None:
        super().__init__(settings, buffer)
        self._max_attempts = settings.options.get("max_attempts")
        self.counts_attempts = self._max_attempts is not None
        pauses = settings.options.get("retry_after_ms") or []
        self._pauses_ms = pauses if isinstance(pauses, Sequence) else [pauses]

    def borrow(self, count: int, terms: LoanTerms) -> Borrowed:
        if self._max_attempts:
            count = self.buffer.borrowable_together(count)
        return super().borrow(count, terms)

    def put_back(self, borrowed: Borrowed, failure: Exception | None) -> None:
        if failure is not None and (self._max_attempts or self._pauses_ms):
            self._fail(self.buffer.entries_of(borrowed), reason_of(failure) or "")
        else:
            self.restore(borrowed)
        self.count_leased(-borrowed.rows)

    def restore(self, borrowed: Borrowed) -> None:
        self.buffer.restore(borrowed)
        self.size += borrowed.rows

    def _fail(self, entries: list[Entry], reason: str) -> None:
        for entry in entries:
            entry.attempts += 1
        for attempts, group in itertools.groupby(entries, lambda entry: entry.attempts):
            alike = list(group)
            if attempts == self._max_attempts:
                for entry in alike:
                    self._bury(DeadLetter(entry.element, attempts, reason))
                self.release(alike)
            else:
                self.place(alike, self._pause_after(attempts))

    def _pause_after(self, attempts: int) -> float:
        pauses = self._pauses_ms
        return pauses[min(attempts, len(pauses)) - 1] / 1000 if pauses else 0

    def _bury(self, letter: DeadLetter) -> None:
        """It goes in even if someone has closed the dead letters."""
        assert self.letters is not None
        self.dead += 1
        self.letters.put(letter)

    def serve_watchers(self) -> None:
        super().serve_watchers()
        letters = self.letters
        if letters is None or not self.closure.closed:
            return
        if self.deleted and not letters.deleted:  # they were first asked for after that
            letters.delete()
        elif self.closure.reason is not None and letters.closure.reason is None:
            letters.close_in_step(cancel=True, error=self.closure.cause)
        elif self.is_over() and not letters.closure.closed:
            letters.close_in_step(cancel=False, error=None)
        self.watched = self.watched or not letters.closure.closed

    def is_over(self) -> bool:
        """Whether readers of the closed queue's dead letters should expect no more."""
        return self._was_reset or self.is_drained()

    def after_close(self) -> None:
        self.watched = True
        super().after_close()

    def delete(self) -> None:
        if self.letters is not None:
            self.letters.delete()
        super().delete()

    def discard(self) -> None:
        super().discard()
        if self.letters is not None:
            self.letters.close_in_step(cancel=True, error=None)
            self.letters.discard()

    def reset(self) -> None:
        super().reset()
        if self.letters is not None:
            self.letters.reset()
