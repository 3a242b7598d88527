"""The nccl path. Every rank must make the same NCCL calls, whatever its own array's strides."""

from allreduce.arrays import ArrayInfo
from allreduce.group.signatures import make_header
from allreduce.paths.nccl_link import SCRATCH_BYTES, NcclLink, nccl_dtype, nccl_module, nccl_op
from allreduce.paths.staging import Stager, chunks, padded, sliced_chunks

_DIVIDE_BYTES = 1 << 32  # A staging kernel counts packs in 32 bits.


class NcclPlan:
    def __init__(self, array: ArrayInfo, op: str, arithmetic: str, link: NcclLink) -> None:
        self.header = make_header(
            "allreduce",
            count=array.count,
            dtype=array.dtype,
            op=op,
            path="nccl",
            arithmetic=arithmetic,
            on_gpu=True,
            location=array.contiguous,
        )
        self._array = array
        self._arithmetic = arithmetic
        self._link = link
        # NCCL's own average scales each term, where ours divides the sum.
        self._op = nccl_op("sum" if op == "avg" else op)
        self._dtype = nccl_dtype("float32" if arithmetic == "widened" else array.dtype)

        def stager(kernel: str) -> Stager:
            return Stager(link.gpu, kernel, array, op, link.ranks)

        suffix = "_wide" if arithmetic == "widened" else ""
        self._stage, self._unstage = stager(f"stage{suffix}"), stager(f"unstage{suffix}")
        self._fold = stager("fold") if arithmetic == "ordered" else None
        self._divide = stager("divide") if arithmetic == "native" and op == "avg" else None

    def run(self, address: int, stream: int, alike: bool) -> None:
        """`alike`: every rank is known to have this very header."""
        link, array = self._link, self._array
        link.connect()
        link.mark(stream, entering=True)
        if self._fold:
            self._reduce_in_rank_order(self._fold, address, stream)
        elif self._arithmetic == "native" and alike and array.contiguous:
            self._allreduce(address, array.count, stream)
        else:
            self._reduce_staged(address, stream)
        if self._divide:
            for offset, nbytes in chunks(array.nbytes, _DIVIDE_BYTES):
                self._divide(stream, address, offset, 0, nbytes)
        link.mark(stream, entering=False)

    def _allreduce(self, address: int, count: int, stream: int) -> None:
        with self._link.use() as comm:
            comm.allReduce(address, address, count, self._dtype, self._op, stream)

    def _reduce_staged(self, address: int, stream: int) -> None:
        scratch = self._link.scratch.address
        growth = 2 if self._arithmetic == "widened" else 1
        for offset, nbytes in chunks(self._array.nbytes, SCRATCH_BYTES // growth):
            self._stage(stream, address, offset, scratch, nbytes)
            count = padded(nbytes) // self._array.itemsize
            self._allreduce(scratch, count, stream)
            self._unstage(stream, address, offset, scratch, nbytes)

    def _reduce_in_rank_order(self, fold: Stager, address: int, stream: int) -> None:
        """NCCL only moves bytes: swap slices, reduce our own, gather the results."""
        nccl, ranks = nccl_module(), self._link.ranks
        outgoing = self._link.scratch.address
        incoming = outgoing + SCRATCH_BYTES // 2
        for offset, slice_bytes in sliced_chunks(self._array.nbytes, SCRATCH_BYTES // 2, ranks):
            self._stage(stream, address, offset, outgoing, ranks * slice_bytes)
            with self._link.use() as comm:
                nccl.groupStart()
                try:
                    for peer in range(ranks):
                        start = peer * slice_bytes
                        comm.send(outgoing + start, slice_bytes, nccl.NCCL_UINT8, peer, stream)
                        comm.recv(incoming + start, slice_bytes, nccl.NCCL_UINT8, peer, stream)
                finally:
                    nccl.groupEnd()
            fold(stream, 0, 0, incoming, slice_bytes)
            with self._link.use() as comm:
                comm.allGather(incoming, outgoing, slice_bytes, nccl.NCCL_UINT8, stream)
            self._unstage(stream, address, offset, outgoing, ranks * slice_bytes)
