"""What becomes of an element whose lease fails: retries, and dead letters."""

from aioflow._base.closing import reason_of
from aioflow._memory.queue.buffers import Borrowed, Buffer, Returned
from aioflow._memory.queue.rules import QueueRules
from aioflow._objects.queue import DeadLetter
from aioflow._objects.queue_settings import QueueSettings
from aioflow._waiting.deadlines import Deadlines
from aioflow._waiting.seam import LoanTerms


class RetryRules(QueueRules):
    letters: QueueRules | None = None
    """Its dead letters, once it needs them."""

    def __init__(self, settings: QueueSettings, buffer: Buffer) -> None:
        super().__init__(settings, buffer)
        self._max_attempts = settings.options.get("max_attempts")
        self.counts_attempts = self._max_attempts is not None
        self._resting: dict[int, Returned] = {}
        """The rows that wait for a retry, by their places."""
        if delay := settings.options.get("retry_after_ms"):
            self.timers = [Deadlines(delay / 1000, self._retry)]

    def borrow(self, count: int, terms: LoanTerms) -> Borrowed:
        if self._max_attempts:
            count = self.buffer.borrowable_together(count)
        return super().borrow(count, terms)

    def put_back(self, borrowed: Borrowed, failure: Exception | None) -> None:
        if failure is None or not (self._max_attempts or self.timers):
            super().put_back(borrowed, None)
            return
        rows, reason = self.buffer.rows_of(borrowed), reason_of(failure) or ""
        if self._max_attempts:
            rows = [row._replace(attempts=row.attempts + 1) for row in rows]
            for row in rows:
                if row.attempts == self._max_attempts:
                    self._bury(DeadLetter(row.element, row.attempts, reason))
            rows = [row for row in rows if row.attempts < self._max_attempts]
        if self.timers:
            self._resting |= {row.place: row for row in rows}
            self.retrying += len(rows)
            self.timers[0].follow_loop()
            self.timers[0].start([row.place for row in rows])
        else:
            self.buffer.take_back(rows)
            self.size += len(rows)
        self.count_leased(-borrowed.rows)

    def _retry(self, places: list[int]) -> None:
        self.buffer.take_back(map(self._resting.pop, places))
        self.size += len(places)
        self.retrying -= len(places)
        self.count_leased(0)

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
        elif (self._was_reset or self.is_drained()) and not letters.closure.closed:
            letters.close_in_step(cancel=False, error=None)
        self.watched = self.watched or not letters.closure.closed

    def after_close(self) -> None:
        self.watched = True
        super().after_close()

    def delete(self) -> None:
        if self.letters is not None:
            self.letters.delete()
        super().delete()

    def reset(self) -> None:
        super().reset()
        if self.letters is not None:
            self.letters.reset()
