"""What the backend needs of its surroundings: the network, and the GPUs."""

import contextlib
import os
import subprocess
import sys
import textwrap
import types
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from support.commands import write_script
from support.job import DEADLINE

from allreduce.arrays import PYTORCH
from allreduce.torch.work import SideStream

# Two nodes joined by a cable. Each knows itself by loopback, as Debian's /etc/hosts has it.
# Their addresses sort after loopback, or Gloo would happen to dial in the direction that works.
TWO_NODES = """
    set -e
    ip link add name cable0 type veth peer name cable1
    node() {
        printf '127.0.0.1 localhost\\n127.0.1.1 node%s\\n' $1 > hosts$1
        [ $1 = 0 ] || echo '192.168.9.1 node0' >> hosts$1
        mount --bind hosts$1 /etc/hosts
        hostname node$1
        ip link set lo up
        ip address add 192.168.9.$(($1 + 1))/24 dev cable$1
        ip link set cable$1 up
        RANK=$1 "${@:2}"
    }
    export -f node
    mkfifo made moved
    unshare --net --uts --mount bash -ec 'echo > made; read < moved; node 1 "$@"' - "$@" &
    read < made
    ip link set cable1 netns $!
    exec 9< /proc/$!/ns/net  # Or the cable would vanish when node 1 ends.
    echo > moved
    node 0 "$@"
    wait $!
"""
OWN_NAMESPACES = ["unshare", "--map-root-user", "--net", "--uts", "--mount"]
ENDED_WITH_IT = ["--pid", "--fork", "--kill-child", "--mount-proc"]


def on_two_nodes(folder, *command):
    folder.mkdir()
    script = textwrap.dedent(TWO_NODES)
    return subprocess.run(
        [*OWN_NAMESPACES, *ENDED_WITH_IT, "bash", "-c", script, "-", *map(str, command)],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )


@pytest.mark.slow
def test_nodes_whose_names_resolve_to_loopback(tmp_path):
    try:
        trial = on_two_nodes(tmp_path / "trial", "true")
    except FileNotFoundError as error:
        pytest.skip(f"network namespaces cannot be made: {error}")
    if trial.returncode:
        pytest.skip(f"network namespaces cannot be made: {trial.stderr}")
    text = """
        import os, socket, torch, torch.distributed as dist, allreduce.torch

        rank = int(os.environ["RANK"])
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"

        def attempt(name, address):
            try:
                dist.init_process_group(
                    "allreduce", address, world_size=2, rank=rank, pg_options={"device": "cpu"}
                )
            except allreduce.SetupError as error:
                return os.write(1, f"<{name} {'GLOO_SOCKET_IFNAME' in str(error)}>".encode())
            tensor = torch.tensor([rank + 2])
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, dist.ReduceOp.PRODUCT)
            os.write(1, f"<{name} {tensor.item()}>".encode())
            dist.barrier()
            dist.destroy_process_group()

        attempt("routed", "tcp://node0:29500")
        attempt("unrouted", f"file://{__file__}.1")
        os.environ["GLOO_SOCKET_IFNAME"] = "absent"
        attempt("misnamed", f"file://{__file__}.2")
        os.environ["GLOO_SOCKET_IFNAME"] = f"cable{rank}"
        attempt("named", f"file://{__file__}.3")
    """
    outcome = on_two_nodes(tmp_path / "run", sys.executable, write_script(tmp_path, text))
    told = ["routed 25", "unrouted True", "misnamed True", "named 25"]
    assert [outcome.stdout.count(f"<{each}>") for each in told] == [2] * 4, outcome
    assert outcome.returncode == 0, outcome.stderr


class Runtime:
    """Stands for PyTorch's runtime on several GPUs, and notes which of them get a context.

    As in PyTorch's CUDAGuardImpl, whatever is done to an event selects its GPU and then the one
    before, and so creates a context on each. Only `device_index` and `restore_gpu` go back
    without one.
    """

    def __init__(self):
        self.current, self.contexts, self.streams = 0, set(), {}

    def set_device_index(self, gpu):
        self.current = gpu
        self.contexts.add(gpu)

    def current_gpu(self):
        return self.current

    def restore_gpu(self, gpu):
        self.current = gpu

    @contextlib.contextmanager
    def device_index(self, gpu):
        previous = self.current
        self.set_device_index(gpu)
        try:
            yield
        finally:
            self.current = previous

    def current_stream(self, gpu):
        return self.streams.setdefault(gpu, self.new_stream(torch.device("cuda", gpu)))

    def select_stream(self, stream):
        self.set_device_index(stream.gpu)
        self.streams[stream.gpu] = stream

    def new_stream(self, device, priority=0):
        def visit(*_):
            self.contexts |= {device.index, self.current}
            return True

        event = type("Event", (), {"query": visit, "__del__": visit})
        return types.SimpleNamespace(
            gpu=device.index,
            wait_stream=visit,
            wait_event=visit,
            record_event=lambda: visit() and event(),
        )


def test_a_rank_that_never_selected_its_gpu_creates_no_other_context():
    runtime, seen = Runtime(), []
    with (
        mock.patch("allreduce.torch.work.runtime", runtime),
        mock.patch.object(torch.accelerator, "device_index", runtime.device_index),
        mock.patch.object(torch, "Stream", runtime.new_stream),
        # Our own events restore the thread's context without creating any.
        mock.patch.dict(sys.modules, {"allreduce.devices.driver": mock.Mock()}),
        mock.patch.multiple(
            "allreduce.torch.work",
            SideStreams=mock.Mock(),
            Handle=mock.Mock(),
            add_side_stream=mock.Mock(),
        ),
        mock.patch.object(PYTORCH, "current_stream", runtime.current_stream),
    ):
        side, origin = SideStream(3), runtime.current_stream(3)
        work = side.start(
            mock.Mock(), [], [], lambda: seen.append((runtime.current, runtime.current_stream(3)))
        )
        assert work.is_completed()
        assert work.wait()
        tensor = mock.Mock(record_stream=lambda stream: stream.record_event())
        unawaited = side.start(mock.Mock(), [], [tensor], tuple)
        del work, unawaited
    assert seen == [(3, side.stream)]
    assert (runtime.contexts, runtime.current, runtime.current_stream(3)) == ({3}, 0, origin)
