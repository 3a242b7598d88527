"""Futures, the backward pass, tensors, and the current GPU and stream."""

import torch

from allreduce.torch.compat.checks import require

set_unwrap_func = require("torch.futures:Future._set_unwrap_func")
current_graph_task_id = require("torch:_C._current_graph_task_id")  # Negative outside a backward.
call_after_backward = require("torch.autograd:Variable._execution_engine.queue_callback")
neg_view = require("torch:_neg_view")
_count_users = require("torch:_C._storage_Use_Count")

if torch.backends.cuda.is_built():
    require("torch:_C._cuda_getCurrentRawStream")  # For `arrays.py`, which lies below too.


# The current GPU and stream. `torch.accelerator` wraps these, which doubles their cost.

current_gpu = require("torch:_C._accelerator_getDeviceIndex")
current_stream = require("torch:_C._accelerator_getStream")
select_stream = require("torch:_C._accelerator_setStream")  # It selects the stream's GPU too.
# Unlike the other ways to select a GPU, this creates no context there.
restore_gpu = require("torch:_C._accelerator_maybeExchangeDevice")


def has_no_tensor(storage: torch.UntypedStorage) -> bool:
    return bool(_count_users(storage._cdata) == 1)
