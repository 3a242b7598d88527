"""PyTorch's plugin, through which ALLREDUCE_TORCH gives an unedited program our backend.

Every `import torch` in the environment calls it, and would fail with it. So it lies outside the
package, imports nothing unless the variable is on, and raises nothing.
"""

import os
import sys

_VARIABLE = "ALLREDUCE_TORCH"
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def load() -> None:
    """Take over PyTorch's process groups if the variable asks for it, or say why not."""
    spellings = sorted(name for name in os.environ if name.upper() == _VARIABLE)
    value = next(filter(None, (os.environ[name].strip() for name in spellings)), "0")
    if value.lower() in _OFF:
        return
    if value.lower() not in _ON:
        _give_up(f"it must be one of {', '.join(_ON + _OFF)}, not {value!r}")
        return
    try:
        from allreduce.bootstrap import torch_variables
        from allreduce.torch import takeover

        torch_variables.fill_in()
        takeover.install()
    except Exception as error:
        _give_up(" ".join(str(error).split()) or repr(error))


def _give_up(reason: str) -> None:
    os.environ[_VARIABLE] = "0"  # So that a launcher's ranks do not each say it again.
    sys.stderr.write(
        f"allreduce: {_VARIABLE} is ignored, and PyTorch's own backends will run: {reason}\n"
    )
