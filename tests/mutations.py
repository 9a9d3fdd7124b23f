"""Shows that the tests bite: break one mechanism at a time in a copy, and expect a failure."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
MUTATIONS = {
    "hand-off: nothing is held for a woken call": (
        "_waiting/line.py",
        "waiter.held = amount\n        self.held += amount",
        "waiter.held = 0",
        "tests/waiting",
    ),
    "merge: a queue that got an element between steps is not asked again": (
        "_flow/merge.py",
        "            self._to_ask.add(source)\n            self._must_look_again = True",
        "            self._must_look_again = True",
        "tests/flow/test_merge_between_steps.py",
    ),
    "atomicity: a batch that fits goes in piecemeal": (
        "_memory/queue/operations.py",
        "self.streams = self.count > capacity",
        "self.streams = self.count > 1",
        "tests/memory/test_queues.py",
    ),
    "topics: a value is freed when its first subscription has it": (
        "_stored/lua/log.lua",
        "field_of(-count)) == 0",
        "field_of(-count)) >= 0",
        "tests/contract/test_topics.py",
    ),
    "topics: a backlog that is taken in bit by bit is not joined up": (
        "_stored/lua/log.lua",
        "if last and continues(",
        "if false and continues(",
        "tests/on_redis/test_stored_topics.py",
    ),
    "topics: an absent subscription that drops is never visited": (
        "_stored/lua/subscriptions.lua",
        "return S.overflow and S.capacity and",
        "return false and",
        "tests/on_redis/test_stored_topics.py",
    ),
    "topics: a grant that a dead client never had costs an attempt": (
        "_stored/lua/clients.lua",
        "call.held and call.given_at ~= now and",
        "",
        "tests/on_redis/test_stored_topics.py",
    ),
    "topics: a removed backlog is freed in one script": (
        "_stored/lua/subscriptions.lua",
        "release_some(VALUES_TO_FREE)",
        "release_some(10000000)",
        "tests/on_redis/test_stored_topics.py",
    ),
    "topics: a handle that leaves keeps its waiting reads": (
        "_memory/topic/attachment.py",
        "self.attachment.reads.add(self)",
        "pass",
        "tests/memory/test_topic_machine.py",
    ),
    "batch limits: a thread that hangs is used again": (
        "_workers/thread_worker.py",
        "self._shift_alarm.cancel()\n        if self._is_thread_given_up:",
        "self._shift_alarm.cancel()\n        if False:",
        "tests/flow/test_batcher_timeouts.py",
    ),
    "copying: the caller's array is kept": (
        "_elements/component.py",
        "return self.copy(self.check(value))",
        "return self.check(value)",
        "tests/elements",
    ),
    "turn-passing: a call that leaves wakes nobody": (
        "_waiting/rules.py",
        "self.line.remove(self)\n            self.rules.settle()",
        "self.line.remove(self)",
        "tests/waiting/test_cancellation.py",
    ),
    "settling: a closed queue does not notice that its last writer has gone": (
        "_memory/queue/rules.py",
        "if readers.waiting and self.closure.closed:",
        "if False:",
        "tests/memory/test_queue_fast_paths.py",
    ),
    "fast paths: a fast read passes rows that came back": (
        "_memory/queue/rules.py",
        "has_entries = self.buffer.must_merge or self.delayed",
        "has_entries = self.delayed",
        "tests/memory/test_queue_fast_paths.py",
    ),
    "recounting: waiting inserts keep their first count": (
        "_memory/barrier/rules.py",
        "writers.recount(write, want, slot=False, urgent=not want)",
        "pass",
        "tests/memory/test_barrier.py",
    ),
    "topic: room held for a publisher that has left still counts": (
        "_memory/topic/rules.py",
        "if writers.held < self._held_when_full:",
        "if False:",
        "tests/memory/test_overflow_and_topics.py",
    ),
    "threads: a failure leaves the gate open": (
        "_workers/thread_worker.py",
        "            if shift.is_wanted:\n                self.gate.shut(self)\n",
        "",
        "tests/workers/test_rules.py",
    ),
    "threads: a call that was given up is not counted": (
        "_workers/thread_worker.py",
        "return self.abandon(idle)",
        "return self.timeout_error()",
        "tests/workers/test_rules.py",
    ),
    "processes: a failure sets no flag": (
        "_workers/process/child.py",
        "page.set_flag(place, True)",
        "pass",
        "tests/workers/test_rules.py",
    ),
    "processes: a death fails the calls that were only sent": (
        "_workers/process/worker.py",
        "position <= last_to_fail and ",
        "",
        "tests/workers/test_processes.py",
    ),
    "processes: two calls share a region": (
        "_workers/process/worker.py",
        "= [*process.regions] or",
        "= process.regions[:1] * launch.MOST_SENT or",
        "tests/workers/test_processes.py",
    ),
    "contexts: an item's context serves the next": (
        "_workers/worker.py",
        "context is None or context or workers_context",
        "context is None",
        "tests/workers/test_rules.py",
    ),
    "cancelling: it is repeated at once": (
        "_workers/cancelling.py",
        "self.is_due = True, self._insists",
        "self.is_due = True, True",
        "tests/workers/test_cancelling.py",
    ),
    "cancelling: it pierces a shield": (
        "_workers/cancelling.py",
        " or self._is_shielded()",
        "",
        "tests/workers/test_cancelling.py",
    ),
    "branch: the next item starts beside what is left of the last": (
        "_flow/pipeline/calling.py",
        "        self.engine.doorbell.ring()\n        await worker.recover()\n",
        "        self.engine.doorbell.ring()\n",
        "tests/workers/test_rules.py",
    ),
    "Ctrl-C: steps run in the main thread": (
        "_workers/errands.py",
        "return ThreadErrand(_stand_in, function).run()",
        "return function()",
        "tests/workers/test_interrupts.py",
    ),
    "Ctrl-C: an exit that never ran is forgotten": (
        "_workers/blocks.py",
        "        block.abandon()",
        "        pass",
        "tests/workers/test_interrupts.py",
    ),
    "windows: a marker overtakes unordered items": (
        "_flow/pipeline/window.py",
        "(marker, self._items.copy())",
        "(marker, set())",
        "tests/flow/test_pipeline_model.py",
    ),
    "ledger: a flat_map's results do not hold their element": (
        "_flow/pipeline/flattening.py",
        "self.ledger.share(item.loans, len(values))",
        "pass",
        "tests/flow/test_pipeline_model.py",
    ),
    "checkpoint: a skipped failure is recorded": (
        "_flow/pipeline/resuming.py",
        "self.ledger.acknowledges_skipped = False",
        "pass",
        "tests/flow/test_pipeline_model.py",
    ),
    "checkpoint: the last records are not written": (
        "_flow/checkpoint/checkpoint.py",
        "        self._write()\n        file,",
        "        file,",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "checkpoint: a second run gets in": (
        "_flow/checkpoint/lock.py",
        "fcntl.LOCK_EX",
        "fcntl.LOCK_SH",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "checkpoint: only SQLite's own locks say that it is open": (
        "_flow/checkpoint/pins.py",
        "fcntl.F_RDLCK",
        "fcntl.F_UNLCK",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "checkpoint: a descriptor is closed beside the user's own connection": (
        "_flow/checkpoint/pins.py",
        "if _identity(descriptor) not in open_files:",
        "if True:",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "checkpoint: a forked child keeps parked descriptors": (
        "_flow/checkpoint/pins.py",
        "after_fork(_close_parked_in_a_child)",
        "",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "checkpoint: a run connects beside parked descriptors": (
        "_flow/checkpoint/file.py",
        "self._pins.take_parked()",
        "pass",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "checkpoint: a moved file's log stays behind": (
        "_flow/checkpoint/file.py",
        "self.empty_log_if_moved(self._database)",
        "pass",
        "tests/flow/test_pipeline_checkpoint.py",
    ),
    "unbatch: the first row acknowledges its batch": (
        "_flow/pipeline/batching.py",
        "self.ledger.share(loans, len(rows))",
        "self.ledger.share(loans, 1)",
        "tests/flow/test_pipeline_batches.py",
    ),
    "retries: the server's word holds one item alone": (
        "_flow/pipeline/calling.py",
        "self._hold.extend(decision.servers_wait)",
        "pass",
        "tests/flow/test_pipeline_retries.py",
    ),
    "serial_by: no worker is kept for the oldest item": (
        "_flow/pipeline/dispatching.py",
        "taken += oldest not in self.active",
        "pass",
        "tests/flow/test_pipeline_retries.py",
    ),
    "serial_by: a thread that was given up frees its key": (
        "_flow/pipeline/dispatching.py",
        "elif abandoned:",
        "elif False:",
        "tests/flow/test_pipeline_retries.py",
    ),
    "max_workers: an error of the only call is taken for a limit": (
        "_flow/pipeline/tuning.py",
        "running > 1 and ",
        "",
        "tests/flow/test_pipeline_tuning.py",
    ),
    "max_workers: each refusal is a cut": (
        "_flow/pipeline/tuning.py",
        "is_overload and wave.earlier_cuts == self._cuts",
        "is_overload",
        "tests/flow/test_pipeline_tuning.py",
    ),
    "setup: a replacement thread keeps the old resource": (
        "_workers/thread_worker.py",
        "True, self._resource is None",
        "True, True",
        "tests/workers/test_setup.py",
    ),
    "sinks: a stored run waits for room in its own source": (
        "_stored/lua/queue.lua",
        "write.over_capacity and math.huge or ",
        "",
        "tests/contract/test_until_empty.py",
    ),
    "merge: one source that runs dry cuts the remainder": (
        "_flow/pipeline/borrowing.py",
        "return [PARTIAL_FLUSH]",
        "return [FLUSH]",
        "tests/flow/test_pipeline_inputs.py",
    ),
    "Redis: a cancelled write does not wait for its verdict": (
        "_stored/client/call.py",
        "return self.is_shielded or (self.writes and bool(self.client))",
        "return self.is_shielded",
        "tests/on_redis/test_cancelled_writes.py",
    ),
    "Redis: a grant is believed after a stall": (
        "_stored/client/session.py",
        " and not self.pacing.has_stalled()",
        "",
        "tests/on_redis/test_wake_ups.py",
    ),
    "Redis: the fast path writes past the capacity": (
        "_stored/lua/fast_path.lua",
        "- S.size - S.held",
        "- S.size",
        "tests/on_redis/test_fast_path.py",
    ),
    "Redis: a cancelled read keeps its rows": (
        "_stored/lua/calls.lua",
        "else finish(call, false, failure) end",
        "else finish(call, true) end",
        "tests/contract",
    ),
    "bulk: the end of one loan ends its whole grant": (
        "_stored/lua/control.lua",
        "if #positions == read.rows then return read end",
        "do return read end",
        "tests/on_redis/test_bulk.py",
    ),
    "bulk: a borrower leaves waiting readers no share": (
        "_stored/lua/counted.lua",
        "math.ceil(S.size / math.max(1, S.readers))",
        "S.size",
        "tests/on_redis/test_bulk.py",
    ),
    "bulk: a sink's whole offer counts as written": (
        "_flow/pipeline/delivery.py",
        "consume_following(written - 1)",
        "consume_following(len(values) - 1)",
        "tests/on_redis/test_bulk.py",
    ),
    "crashes: others start beside an element that must run alone": (
        "_flow/pipeline/source.py",
        "not await self._until_holding(0, limit)",
        "False",
        "tests/on_redis/test_crashes.py",
    ),
    "crashes: an element that must run alone starts beside others": (
        "_flow/pipeline/source.py",
        "await self._until_holding(1, 0 if has_timed_out else limit)",
        "True",
        "tests/on_redis/test_crashes.py",
    ),
    "crashes: an element that was joined by others still counts as alone": (
        "_flow/pipeline/source.py",
        'await loan.set_phase("timed_out")',
        "pass",
        "tests/on_redis/test_crashes.py",
    ),
    "crashes: a crash among others takes the last attempt": (
        "_stored/lua/retries.lua",
        "among_others = 3",
        "among_others = 0",
        "tests/on_redis/test_crashes.py",
    ),
    "crashes: extra attempts have no end": (
        "_stored/lua/retries.lua",
        "among_others = 3",
        "among_others = math.huge",
        "tests/on_redis/test_crashes.py",
    ),
    "slices: a call's time runs out while it waits for its slice": (
        "_stored/lua/calls.lua",
        "if not unfinished then return fail(call, 'late') end",
        "do return fail(call, 'late') end",
        "tests/on_redis/test_large_objects.py",
    ),
    "slices: one script wakes every reader": (
        "_stored/lua/counted.lua",
        "is_behind = not has_time()",
        "is_behind = false",
        "tests/on_redis/test_large_objects.py",
    ),
    "SQLite: a connection is carried over a fork": (
        "_sqlite/holding.py",
        "            file.close_database()\n\n    def in_child",
        "\n    def in_child",
        "tests/on_sqlite/test_kills.py",
    ),
    "SQLite: Ctrl-C ends a fork's hook for good": (
        "_workers/forks.py",
        "in range(2)",
        "in range(1)",
        "tests/workers/test_interrupts.py",
    ),
    "SQLite: the cache outlives another's write": (
        "_stored/sqlite/database.py",
        "            self._interpreter.forget()\n",
        "",
        "tests/on_sqlite/test_commands.py",
    ),
    "SQLite: a member joins a head that is not whole": (
        "_stored/sqlite/lua/sorted_sets.lua",
        "if place == 1 and not set.is_whole then return end",
        "",
        "tests/on_sqlite/test_commands.py",
    ),
    "SQLite: the time follows the wall clock backwards": (
        "_stored/sqlite/clock.py",
        "max(wall, self.time + gain)",
        "wall",
        "tests/on_sqlite/test_waking.py",
    ),
    "SQLite: a write takes the last of the disk": (
        "_stored/sqlite/space.py",
        "        raise NoRoomError",
        "        pass",
        "tests/on_sqlite/test_full_disk.py",
    ),
    "SQLite: a commit in doubt counts as not run": (
        "_stored/sqlite/worker.py",
        "job.may_have_run or errors.may_have_committed(error)",
        "False",
        "tests/on_sqlite/test_files.py",
    ),
    "SQLite: a long lock counts against the other clients": (
        "_stored/sqlite/link.py",
        "self.worker.seconds_since_long_write() < self.home.grace",
        "False",
        "tests/on_sqlite/test_kills.py",
    ),
    "SQLite: a full socket is not made up for": (
        "_stored/sqlite/link.py",
        "len(wake_ups) >= _DATAGRAMS_OF_A_FULL_SOCKET",
        "False",
        "tests/on_sqlite/test_waking.py",
    ),
    "options: a delayed element loses its place": (
        "_memory/queue/buffers.py",
        "return bool(entry.rank <= self._next_number)",
        "return True",
        "tests/contract/test_queue_options.py",
    ),
    "options: a read passes the parts of a delayed stream": (
        "_memory/queue/rules.py",
        "        if self.delayed:\n            self.stop_fast_reads()\n",
        "",
        "tests/memory/test_queue_times.py",
    ),
    "options: a woken reader gets what has expired": (
        "_memory/queue/tracked.py",
        "self.rules.run_due_timers()",
        "pass",
        "tests/memory/test_queue_times.py",
    ),
    "options: a grant that has expired in the mail is read": (
        "_stored/objects/reads.py",
        "self._expiry = self.stored.expiry_of(verdict.value)",
        "pass",
        "tests/contract/test_queue_options.py",
    ),
    "options: a waiting write keeps its first count of repeats": (
        "_stored/lua/queue.lua",
        "if S.unique_by and not write.has_come_first then",
        "if false then",
        "tests/contract/test_queue_options.py",
    ),
    "options: reads go on beside a backlog": (
        "_stored/lua/queue_times.lua",
        "kind.is_paused = S.is_dated and is_stale",
        "",
        "tests/on_redis/test_stored_options.py",
    ),
    "options: only a deadline's maker has a timer for it": (
        "_stored/lua/tick.lua",
        "math.huge) then wake_everyone() end",
        "math.huge) then end",
        "tests/on_redis/test_stored_options.py",
    ),
    "options: a key is not remembered": (
        "_stored/lua/queue_options.lua",
        "      remember(entry[6])\n",
        "",
        "tests/on_redis/test_stored_options.py",
    ),
}


def first_failure(tests, file=None, old=None, new=None):
    """Run tests on a copy of the source. Return None if they all pass."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(ROOT / "aioflow", Path(folder) / "aioflow")
        if file is not None:
            source = (copy / file).read_text()
            assert source.count(old) == 1, f"{file} no longer has {old!r} exactly once"
            (copy / file).write_text(source.replace(old, new))
        command = [Path(sys.executable).with_name("pytest"), "-xq", "-rfE", "--tb=no", tests]
        environment = {**os.environ, "PYTHONPATH": folder}
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if not run.returncode:
        return None
    lines = run.stdout.splitlines()
    return next((line for line in lines if line.startswith(("FAILED", "ERROR"))), lines[-1])


def main(only=""):
    """Try the mutations whose names contain `only`."""
    chosen = {name: mutation for name, mutation in MUTATIONS.items() if only in name}
    for tests in dict.fromkeys(tests for *_, tests in chosen.values()):
        if failure := first_failure(tests):
            return f"{tests} fails with no mutation, so it can show nothing:\n    {failure}"
    survivors = 0
    for name, (*change, tests) in chosen.items():
        failure = first_failure(tests, *change)
        survivors += failure is None
        print(f"{name}\n    {failure or 'SURVIVED'}", flush=True)
    return survivors


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
