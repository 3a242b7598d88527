"""Seeds that depend on the test alone, and not on what its process or its ranks ran before."""

import itertools
import zlib

current_test = None
_seeds = itertools.count()


def start_test(name):
    """Tests get different data, so that what one left in a workspace is no answer for the next."""
    global current_test, _seeds
    current_test, _seeds = name, itertools.count(zlib.crc32(name.encode()))


def next_seed():
    """Return a seed that is fresh for each call, and the same on every rank."""
    return next(_seeds)
