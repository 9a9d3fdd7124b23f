"""Where code runs: our threads, processes and private loops, and the calls that cross between them.

Nothing else in the package starts a thread or a process for users' code, or owns a loop.
"""
