"""A proxy on loopback, in a process of its own, that adds 1 ms to every round trip."""

import contextlib
import multiprocessing
import queue
import socket
import threading
import time

DELAY = 0.001


def _receive(source, arrived, delay):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            arrived.put((time.perf_counter() + delay, data))
    arrived.put(None)


def _send(target, arrived):
    with contextlib.suppress(OSError):
        for due, data in iter(arrived.get, None):
            if (wait := due - time.perf_counter()) > 0:
                time.sleep(wait)
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def _serve(listener, port):
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, target, delay in ((client, server, 0), (server, client, DELAY)):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            arrived = queue.SimpleQueue()
            threading.Thread(target=_receive, args=(source, arrived, delay), daemon=True).start()
            threading.Thread(target=_send, args=(target, arrived), daemon=True).start()


@contextlib.contextmanager
def delayed(server):
    """Give the URL of that server behind the delay."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_serve, args=(listener, server.port), daemon=True)
        process.start()
        try:
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()
