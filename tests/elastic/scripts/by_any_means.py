"""Starts ranks that meet in PyTorch's store, and starts each again until one has succeeded.

Arguments: the node of each rank, joined by commas, and then a script with its own. The ranks are
forked, so that PyTorch is imported only once.
"""

import os
import runpy
import socket
import sys

import allreduce.bootstrap.lasting_store  # noqa: F401
from allreduce.launcher.nodes import variables_of_node

nodes, sys.argv = sys.argv[1].split(","), sys.argv[2:]
with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
os.environ.update(WORLD_SIZE=str(len(nodes)), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
ranks, has_succeeded = {}, False


def start(rank, serves_store):
    if pid := os.fork():
        ranks[pid] = rank
        return
    os.environ.update(variables_of_node(nodes[rank]), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(not serves_store)  # That spares an import.
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


for rank in range(len(nodes)):
    start(rank, serves_store=True)
while ranks:
    pid, status = os.wait()
    rank = ranks.pop(pid)
    has_succeeded |= status == 0
    if not has_succeeded and ranks:
        start(rank, serves_store=False)
sys.exit(not has_succeeded)
