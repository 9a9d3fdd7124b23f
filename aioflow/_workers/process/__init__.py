"""A worker whose calls run in a process of its own.

`worker` and `launch` are the parent's side, and `child` is the process's. The rest is used by both,
and imports neither asyncio nor numpy, so that a process starts quickly.
"""
