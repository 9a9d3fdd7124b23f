"""Shows that the tests bite: break one mechanism at a time in a copy, and expect a failure."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
LOCAL = "--ignore=tests/on_redis"
MUTATIONS = {
    "hand-off: nothing is held for a woken call": (
        "_waiting.py",
        "waiter.held = amount\n        self.held += amount",
        "waiter.held = 0",
        LOCAL,
    ),
    "atomicity: a batch that fits goes in piecemeal": (
        "_queue.py",
        "if count > self._capacity:",
        "if count > 1:",
        LOCAL,
    ),
    "copying: the caller's array is kept": (
        "_component.py",
        "return self.copy(self.check(value))",
        "return self.check(value)",
        "tests/test_elements.py",
    ),
    "turn-passing: a call that leaves wakes nobody": (
        "_waiting.py",
        "line.remove(waiter)\n            self._settle()\n            raise",
        "line.remove(waiter)\n            raise",
        "tests/test_cancellation.py",
    ),
    "recounting: waiting inserts keep their first count": (
        "_barrier.py",
        "writers.recount(write, want, slot=False, urgent=not want)",
        "pass",
        "tests/test_barrier.py",
    ),
    "Redis: a cancelled write does not wait for its verdict": (
        "_redis/calling.py",
        "if not (call.insists or (call.writes and call.sent)):",
        "if not call.insists:",
        "tests/on_redis/test_faults.py",
    ),
    "Redis: a cancelled read keeps its rows": (
        "_redis/lua/tick.lua",
        "else finish(call, false) end",
        "else finish(call, true) end",
        "tests/on_redis/test_contract.py",
    ),
}


def first_failure(file, old, new, tests):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "aioflow", Path(folder) / "aioflow") / file
        source = path.read_text()
        assert source.count(old) == 1, f"{file} no longer has {old!r} exactly once"
        path.write_text(source.replace(old, new))
        command = [Path(sys.executable).with_name("pytest"), "-xq", "-rf", "--tb=no", tests]
        environment = {**os.environ, "PYTHONPATH": folder}
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return next((line for line in run.stdout.splitlines() if line.startswith("FAILED")), None)


if __name__ == "__main__":
    survivors = 0
    for name, mutation in MUTATIONS.items():
        failure = first_failure(*mutation)
        survivors += failure is None
        print(f"{name}\n    {failure or 'SURVIVED'}", flush=True)
    sys.exit(survivors)
