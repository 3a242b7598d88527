"""A `torch.distributed` backend: import this, then call `init_process_group("allreduce")`.

To keep another backend, and have only DDP's gradients go through a pipeline, register `ddp_hook`.
"""

# Under ALLREDUCE_TORCH this imports our modules, so none of them may be half imported then.
import torch as _torch  # noqa: F401

from allreduce.torch import compat as _compat  # noqa: F401  # Next, since it checks PyTorch.

# isort: split
from allreduce.torch import rendezvous as _rendezvous
from allreduce.torch import shrink as _shrink
from allreduce.torch.backend import register as _register
from allreduce.torch.feedback import feedback_state_dict, load_feedback_state_dict
from allreduce.torch.hook import ddp_hook, pipeline, use_symmetric_memory

__all__ = [
    "ddp_hook",
    "feedback_state_dict",
    "load_feedback_state_dict",
    "pipeline",
    "use_symmetric_memory",
]

_register()
_rendezvous.install()
_shrink.install()
