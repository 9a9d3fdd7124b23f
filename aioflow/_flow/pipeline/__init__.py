"""`Pipeline`: a source, steps and a consumer, with a bounded window after each.

To follow an item, read `engine` (what moves it), `source` (where it comes from), `calling` (a
step's call, in one of `aioflow._workers`) and `consumer` (where it leaves).
"""
