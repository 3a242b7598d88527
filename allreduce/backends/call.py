"""`CollectiveCall`: the one record that describes a call, from the public method to the kernel."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from allreduce.arrays import ArrayInfo, ceil_div
from allreduce.collectives import COLLECTIVES, WITH_FEEDBACK, Collective
from allreduce.devices import layout
from allreduce.devices.base import SEGMENT_KERNELS, KernelSpec
from allreduce.devices.parameter import Parameter
from allreduce.dtypes import DTYPES
from allreduce.fault.signatures import collective_header
from allreduce.wires import EXACT, Coding, WireFormat, wire_for

# The kernels that never look at a value, and those that never read `x`.
_MOVERS = ("stage", "unstage", "copy", "deal", "hand_on", "collect", *SEGMENT_KERNELS)
_ON_TARGET = (
    *("unstage", "unstage_wide", "divide", "copy", "reduce_staged"),
    *("combine_members", "combine_groups", "hand_on", "collect", "after_trade"),
)


@dataclass(frozen=True)
class Choice:
    """The way a call takes. `transport` is None for `nccl` and `mpi`, which bring their own."""

    path: str
    transport: str | None
    reason: str
    copy_engines: bool = False  # Whether they move the bytes of the pinned transport, or a kernel.
    pulls: bool = False  # Whether a large call may read its peers' memory, in place of writing it.
    uses_host: bool = False  # Whether MPI or Gloo moves bytes, which no CUDA graph can capture.

    def in_words(self) -> str:
        return f"{self.path}{f' over {self.transport}' if self.transport else ''}: {self.reason}"


# The first fields of a `CollectiveCall`, as given. Warm calls take only a plain tuple.
CallKey = tuple[Any, ...]


class CollectiveCall(NamedTuple):
    """A call of a collective, but for its addresses and its stream.

    The caller gives the first fields, and these are part of the key under which a plan is cached.
    The planner fills in the rest before a backend sees it.
    """

    collective: str  # A key of `COLLECTIVES`.
    op: str = "sum"
    path: str | None = None  # As asked for. The planner replaces None with the pipeline's.
    wire: str | None = None
    root: int = 0
    eps: float = 0.0  # Of allreduce_rmsnorm.
    is_compiled: bool = False  # Whether a compiled function makes it.
    uses_pdl: bool = True  # Whether its kernels may start before the one ahead has ended.
    # The package's own call on CPU arrays, which a path or transport for GPUs must not refuse.
    is_bookkeeping: bool = False
    variant: str = ""  # What else a layer above needs the ranks to agree on.

    arrays: tuple[ArrayInfo, ...] = ()  # Of one launch: a long or mixed list is cut into several.
    feedback_index: int = 0  # Which of them is the feedback, if it has any. That comes last.
    part_count: int = 0  # The elements of one rank's part, or of the list.
    norm_columns: int = 0
    list_digest: int = 0  # Of all the list's launches, so that the first catches any difference.
    transport: str = "auto"  # As asked for.
    reproducible: bool = False
    wants_copy_engines: bool = False
    wants_pull: bool | None = None  # None leaves it to the tuning table and the topology.
    choice: Choice = Choice("auto", None, "it has yet to be chosen")

    @property
    def key(self) -> CallKey:
        return tuple(self)[: self._fields.index("arrays")]

    @property
    def row(self) -> Collective:
        if self.has_feedback:
            return WITH_FEEDBACK[self.feedback_index]
        try:
            return COLLECTIVES[self.collective]
        except KeyError:
            known = ", ".join(map(repr, COLLECTIVES))
            raise ValueError(
                f"collective must be one of {known}, not {self.collective!r}"
            ) from None

    @property
    def sent(self) -> tuple[ArrayInfo, ...]:
        """The arrays that are exchanged. Feedback, or those of an epilogue, follow them."""
        operand = self.row.operand
        return tuple(array for index, array in enumerate(self.arrays) if operand(index).is_sent)

    @property
    def dtype(self) -> str:
        return self.arrays[0].dtype

    @property
    def on_gpu(self) -> bool:
        return self.arrays[0].gpu is not None

    @property
    def wire_format(self) -> WireFormat:
        return wire_for(self.wire, self.dtype)

    @property
    def is_exact(self) -> bool:
        return self.wire_format is EXACT

    @property
    def has_feedback(self) -> bool:
        return self.feedback_index > 0

    @property
    def keeps_rank_order(self) -> bool:
        """Whether the ranks' values must be added in rank order."""
        return self.reproducible and self.row.reduces

    @property
    def nbytes(self) -> int:
        """The size of the caller's `x`, or list, which is what `stats` counts."""
        operand = self.row.operand
        inputs = [x for index, x in enumerate(self.sent) if operand(index).name != "out"]
        return sum(x.nbytes for x in inputs or self.sent)

    @property
    def is_out_of_place(self) -> bool:
        return self.collective == "allreduce" and len(self.sent) > 1

    @property
    def source_and_target(self) -> tuple[int, int]:
        """The indices of `x` and `out`. On a rank that has only one of them, it stands for both."""
        return self.row.source_and_target if len(self.arrays) > 1 else (0, 0)

    @property
    def wire_bytes(self) -> int:
        """The size of one rank's part, or of the list, as it travels."""
        coding = self.coding(layout.GPU_PACK_BYTES)
        return self.part_count * coding.nbytes // coding.elements

    def coding(self, pack_bytes: int) -> Coding:
        return self.wire_format.coding(self.dtype, pack_bytes)

    def units(self, coding: Coding) -> int:
        """Return how many units a part has, or the list, in which each array begins a new one."""
        return sum(self._units_of_each(coding))

    def header(
        self, *, arithmetic: str = "native", pulls: bool = False, channels: int = 0, **hint: int
    ) -> bytes:
        """Return what this rank tells its peers of the call. `hint` is a member of `Hint`."""
        collective, detail = self.collective, layout.Detail(root=self.root)
        if self.row.is_list:
            detail = layout.Detail(digest=self.list_digest)
        elif self.is_compiled and self.row.is_allreduce:
            collective = "allreduce"  # Peers may have fused the norm otherwise, or not at all.
        elif self.has_feedback:
            detail = layout.Detail(has_feedback=True)
        elif self.norm_columns:
            detail = layout.Detail(norm_columns=self.norm_columns % (1 << 32))
        return collective_header(
            collective,
            count=self.part_count,
            dtype=self.dtype,
            op=self.op,
            wire=self.wire_format.name,
            path=self.choice.path,
            arithmetic=arithmetic,
            on_gpu=self.on_gpu,
            motion="copy_engines" if self.choice.copy_engines else "pulled" if pulls else "pushed",
            channels=channels,
            variant=self.arrays[0].opaque + self.variant,
            detail=detail,
            hint=layout.Hint(**hint),
        )

    def parameter(self, template: layout.Struct, coding: Coding, pairs: int = 1) -> Parameter:
        """Return a kernel's parameter for the sent arrays and any feedback.

        `template` is a `Call` to copy. An exchange's has room for so many `pairs`.
        """
        dtype = DTYPES[self.dtype]
        words = dtype.itemsize // dtype.word_bytes
        sent = self.sent if words == 1 else [x.in_words(dtype.word_bytes) for x in self.sent]
        if self.row.is_exchange:
            parameter = Parameter(template, [sent[i] for i in self.source_and_target], pairs=pairs)
        elif self.row.is_list:
            starts = itertools.accumulate(self._units_of_each(coding), initial=0)
            parameter = Parameter(template, sent, starts=list(starts))
        elif self.has_feedback:
            parameter = Parameter(
                template, self.arrays, part_count=self.part_count, has_feedback=True
            )
            parameter.call.shares_result = self.choice.path == "oneshot"
        else:
            parameter = Parameter(template, sent, part_count=self.part_count * words)
        parameter.call.op = layout.Op[dtype.kernel_op(self.op)]
        parameter.call.source_array = self.is_out_of_place
        return parameter

    def kernel_spec(self, kernel: str, view: str) -> KernelSpec:
        """Name a kernel for this call, leaving out what makes no difference to it."""
        dtype, only_moves = DTYPES[self.dtype], kernel in _MOVERS or not self.row.reduces
        return KernelSpec(
            kernel,
            dtype=dtype.moves_as if only_moves and self.is_exact else dtype.computes_as,
            op="sum" if only_moves or kernel == "stage_wide" else dtype.kernel_op(self.op),
            view=view,
            wire=self.wire_format.name,
            out_of_place=self.is_out_of_place and kernel not in _ON_TARGET,
        )

    def _units_of_each(self, coding: Coding) -> list[int]:
        counts = [array.count for array in self.arrays] if self.row.is_list else [self.part_count]
        return [ceil_div(count, coding.elements) for count in counts]
