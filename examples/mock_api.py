"""A web API on this machine that has a real one's bad habits. GET /items/7 gives that item."""

import collections
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MOST_AT_ONCE, MOST_IN_A_SECOND, LATENCY = 8, 120, 0.04


def is_missing(number):
    return number % 50 == 13


def hangs(number, earlier_tries):
    return number == 77 or (number % 60 == 7 and not earlier_tries)


class Api(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses, self.tries = collections.Counter(), collections.Counter()
        self.stopped = threading.Event()
        self._lock, self._places = threading.Lock(), threading.Semaphore(MOST_AT_ONCE)
        self._in_each_second = collections.Counter()

    def answer(self, number):
        """Return a status, or None for a request that is never answered."""
        with self._lock:
            if self._in_each_second[second := int(time.monotonic())] >= MOST_IN_A_SECOND:
                return 429
            if not self._places.acquire(blocking=False):
                return 503
            self._in_each_second[second] += 1
            earlier_tries = self.tries[number]
            self.tries[number] += 1
        time.sleep(LATENCY)
        self._places.release()
        if hangs(number, earlier_tries):
            return None
        return 404 if is_missing(number) else 200


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        number = int(self.path.removeprefix("/items/"))
        status = self.server.answer(number)
        self.server.statuses[status] += 1
        if status is None:
            self.server.stopped.wait()
            return
        with contextlib.suppress(ConnectionError):  # the client has given up
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "1")
            self.end_headers()
            if status == 200:
                self.wfile.write(json.dumps({"id": number, "square": number**2}).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Api() as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        try:
            yield api
        finally:
            api.stopped.set()
            api.shutdown()
