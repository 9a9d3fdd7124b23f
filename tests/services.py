"""Starts the example services, and speaks HTTP to them on loopback."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys

from helpers import ROOT, eventually, free_port


@contextlib.asynccontextmanager
async def running(example, *args):
    """Run an example, and at the end kill whatever is left of it and of its children."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        ROOT / "examples" / example,
        *map(str, args),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # the run may ignore it
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        output, _ = await process.communicate()
        print(output.decode())


@contextlib.asynccontextmanager
async def serving(app, release):
    """Serve an app in this process, and give its port. At the end, `release` frees its calls."""
    import uvicorn

    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error", ws="none"))
    task = asyncio.create_task(server.serve())
    try:
        await until(port)
        yield port
    finally:
        release()
        server.should_exit = True
        await task


async def ends_cleanly(process):
    """Wait for the end of a process, and of all its children, which share its output."""
    output, _ = await process.communicate()
    assert b"Traceback" not in output, output.decode()
    assert process.returncode in (0, -signal.SIGTERM)  # uvicorn passes SIGTERM on to itself


async def send(port, path, body=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = "" if body is None else json.dumps(body)
    writer.write(
        f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
    )
    return reader, writer


async def fetch(port, path, body=None):
    reader, writer = await send(port, path, body)
    with contextlib.closing(writer):
        return await reader.read()


async def http(port, path, body=None):
    head, _, payload = (await fetch(port, path, body)).partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(payload)


async def next_chunk(reader):
    """Return the next piece of a stream, or "" at its proper end. A broken stream raises."""
    size = int(await reader.readuntil(b"\r\n"), 16)
    return (await reader.readexactly(size + 2))[:size].decode()


async def until(port, **wanted):
    async def reached():
        with contextlib.suppress(OSError):
            return wanted.items() <= (await http(port, "/statistics"))[1].items()

    await eventually(reached, 60)
