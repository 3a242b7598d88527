"""Shows which Python functions a call runs."""

import gc
import sys

from allreduce import _native


def frames_of(function, *args, **kwargs):
    """Return the qualified names of the functions that are entered, `function` first."""
    names = []

    def note(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_qualname)

    _native.caller_line()  # The flight recorder asks Python once whether a module is a library.
    gc.disable()  # A finalizer would be counted.
    sys.setprofile(note)
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
        gc.enable()
    return names
