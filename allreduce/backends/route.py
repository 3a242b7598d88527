"""Cuts a hierarchical call into chunks and pieces, and says what crosses between the groups.

It is a pure function of what all ranks know. `csrc/collectives/hierarchy.h` explains the terms.
"""

import math

from allreduce.arrays import ceil_div, round_up
from allreduce.backends.call import CollectiveCall
from allreduce.bootstrap.groups import Groups
from allreduce.devices import layout
from allreduce.dtypes import DTYPES
from allreduce.transport.geometry import Capacity
from allreduce.wires import Coding

# A gateway sends so much more, if that saves it a second trade: about what one's latency is worth.
_BYTES_A_TRADE = 32 << 10


class Route:
    """The shape of one hierarchical call.

    In the first *trade* the rails send their groups' *terms*: one partial sum, or to keep rank
    order each member's own values. If each group adds only one piece of a slice, a second trade
    hands the results round.
    """

    def __init__(
        self, call: CollectiveCall, groups: Groups, coding: Coding, capacity: Capacity
    ) -> None:
        self._call, self._groups, self._unit_bytes = call, groups, coding.nbytes
        self._root_group = groups.places[call.root].group
        dtype, largest = DTYPES[call.dtype], max(groups.sizes)
        widening = dtype.widening if call.row.reduces and call.is_exact else 1
        # The members of a small group take fewer bytes than their widened sum.
        self.is_ordered = (
            call.keeps_rank_order or call.collective == "allgather" or largest < widening
        )
        self._term_bytes = coding.nbytes * (1 if self.is_ordered else widening)
        units, most_terms = call.units(coding), largest if self.is_ordered else 1

        slice_units = ceil_div(units, groups.rails)
        self.trades = 2 if self._is_worth_a_second_trade(slice_units, most_terms) else 1
        is_scattered = call.collective == "reduce_scatter"
        adding_groups = len(groups) if self.trades == 2 else 1
        self.pieces = len(groups.places) if is_scattered else adding_groups

        boxed = largest * (len(groups.places) if call.row.has_whole else self.pieces)
        dealt_itemsize = DTYPES["float32" if call.has_feedback else call.dtype].itemsize
        sent = most_terms * (largest if is_scattered else 1)
        most_units = min(
            capacity.box_bytes // (boxed * coding.elements * dealt_itemsize),
            (capacity.message_bytes - layout.ENVELOPE_BYTES) // (sent * self._term_bytes),
        )
        granule = math.lcm(capacity.lockstep_lanes, coding.granule)
        across = groups.rails * (1 if is_scattered else self.pieces)
        # An empty array still takes a chunk, with which its signature travels.
        self.chunks = max(1, ceil_div(units, across * (most_units - most_units % granule)))
        self.piece_units = round_up(ceil_div(units, across * self.chunks), granule)
        self.chunk_units = across * self.piece_units

    def message_bytes(self, trade: int, sender: int, receiver: int) -> int:
        """Return what a gateway of one group sends its like in another for each chunk."""
        collective, sizes = self._call.collective, self._groups.sizes
        piece_bytes = self.piece_units * (self._unit_bytes if trade else self._term_bytes)
        pieces = sizes[sender] if self.is_ordered and trade == 0 else 1
        if collective == "reduce_scatter":
            pieces *= sizes[receiver]
        elif collective == "broadcast" and trade == 0:
            pieces *= sender == self._root_group
        elif collective == "reduce" and trade == self.trades - 1:
            pieces *= receiver == self._root_group
        return layout.ENVELOPE_BYTES + pieces * piece_bytes

    def _is_worth_a_second_trade(self, slice_units: int, terms: int) -> bool:
        if self._call.row.has_whole:
            return False
        if self.is_ordered and not self._call.is_exact:
            return True  # The other paths encode the result, and the bits must be theirs.
        others, term_bytes = len(self._groups) - 1, terms * self._term_bytes
        in_two = others * (term_bytes + self._unit_bytes) / len(self._groups)
        return slice_units * (others * term_bytes - in_two) > _BYTES_A_TRADE
