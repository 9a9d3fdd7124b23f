"""Giving a process random streams of its own.

A generator that came with the function, or that a module seeded as it was imported, is in the same
state in every process. They would all draw the same numbers.
"""

import gc
import sys


def reseed_generators(stream: tuple[int, ...]) -> None:
    """Seed each generator in this process again, from its own state and from `stream`."""
    random, numpy_random = sys.modules.get("random"), sys.modules.get("numpy.random")
    bit_generator = () if numpy_random is None else numpy_random.BitGenerator
    of_the_module = [random.random.__self__] if random else []  # `gc.freeze` may have hidden it
    for each in [*of_the_module, *gc.get_objects()]:
        kind = type(each)  # `isinstance` would ask a lazy proxy for its class
        if random and issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            random.Random.seed(each, repr((each.getrandbits(128), stream)))
            each.gauss_next = None
        elif numpy_random is not None and issubclass(kind, bit_generator):
            seed = numpy_random.SeedSequence([*map(int, each.random_raw(4)), *stream])
            each.__init__(seed)  # not its state alone: `spawn` goes by its seed
