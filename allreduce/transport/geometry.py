"""How many channels a workspace has, and how large their slots are. Sizes are from H100 sweeps."""

from dataclasses import dataclass
from typing import NamedTuple

from allreduce.bootstrap.groups import Groups
from allreduce.devices import layout
from allreduce.devices.compiler import THREAD_GROUPS_PER_BLOCK

DEFAULT_MAX_BLOCKS = 32
MAX_BLOCKS = 64

_KIB = 1 << 10
_MIB = 1 << 20
_CPU_TILE_BYTES = 512 * _KIB
_CPU_THREAD_BYTES = _MIB  # Less would not repay starting a thread.
_GPU_WORKSPACE_BYTES = 48 * _MIB
# Tiles that are in flight together should fit the GPU's L2 cache; beyond it they cost 40% more.
_GPU_TILES_BYTES = 16 * _MIB
_GPU_LARGEST_TILE_BYTES = 128 * _KIB
_GPU_RING_SLICE_BYTES = 32 * _KIB
_GPU_EXCHANGE_SLICE_BYTES = 64 * _KIB
_GPU_SLOT_UNIT_BYTES = layout.WARP_SIZE * layout.GPU_PACK_BYTES
_HEAD_BYTES: int = layout.ChannelHead.SIZE
_STATE_BYTES: int = layout.ChannelState.SIZE
# Small slices put the channels out of step, so that PCIe is busy both ways. This size is a block of
# q8_0 for each thread of a thread group.
_PINNED_SLICE_BYTES = 256 * layout.Q8_BYTES
_PINNED_SLICES = 256  # In flight, over all of a rank's channels and peers.
_PINNED_CHANNELS_BYTES = 48 * _MIB
# For the hierarchical path: a box, and the messages that a gateway gets in one trade.
_GPU_BOX_BYTES, _CPU_BOX_BYTES = 16 * _MIB, 2 * _MIB
_GPU_TRADE_BYTES, _CPU_TRADE_BYTES = 8 * _MIB, 512 * _KIB
_MIN_BLOCKS_BYTES = 4 * _KIB  # A warp's blocks of a lossy wire, before they are encoded.


@dataclass(frozen=True)
class Geometry:
    """The layout of a workspace, which is the same on every rank."""

    ranks: int
    blocks: int
    thread_groups_per_block: int
    ll_slice_bytes: int
    twoshot_slice_bytes: int
    ring_slice_bytes: int
    exchange_slice_bytes: int
    even_exchange_slice_bytes: int  # For when all pairs are busy: see `ExchangeTiling` in pairs.h.
    # The largest array, or part, that each algorithm sends by the LL protocol.
    oneshot_ll_bytes: int
    twoshot_ll_bytes: int
    is_pinned: bool = False  # Whether the workspaces are host memory that a GPU uses.
    staging_bytes: int = 0  # What follows the channels, for a backend that copies through it.
    min_thread_group_bytes: int = 1  # A call takes no more thread groups than have this much to do.

    def max_ll_bytes(self, algorithm: str) -> int:
        return {"oneshot": self.oneshot_ll_bytes, "twoshot": self.twoshot_ll_bytes}[algorithm]

    @property
    def simple_slot_bytes(self) -> int:
        return max(self.twoshot_slice_bytes, self.ring_slice_bytes, self.exchange_slice_bytes)

    @property
    def channel_bytes(self) -> int:
        """Two banks, with a slot of each kind for every rank. Stamps double the data."""
        slots = 2 * self.ranks * (2 * self.ll_slice_bytes + self.simple_slot_bytes)
        return _HEAD_BYTES + slots

    @property
    def channels(self) -> int:
        return self.blocks * self.thread_groups_per_block

    @property
    def states_bytes(self) -> int:
        return self.channels * _STATE_BYTES

    @property
    def channels_bytes(self) -> int:
        return self.channels * self.channel_bytes

    @property
    def workspace_bytes(self) -> int:
        return self.channels_bytes + self.staging_bytes


def cpu_geometry(ranks: int, threads: int = 1) -> Geometry:
    slice_bytes = _power_of_two_below(_CPU_TILE_BYTES // ranks)
    return Geometry(
        ranks,
        1,
        threads,
        ll_slice_bytes=4 * _KIB,
        twoshot_slice_bytes=slice_bytes,
        ring_slice_bytes=slice_bytes,
        exchange_slice_bytes=slice_bytes,
        even_exchange_slice_bytes=slice_bytes,
        # A fence costs a core little, and stamps cost it twice the cache lines.
        oneshot_ll_bytes=2 * layout.CPU_PACK_BYTES,
        twoshot_ll_bytes=2 * layout.CPU_PACK_BYTES,
        min_thread_group_bytes=_CPU_THREAD_BYTES,
    )


def cpu_threads(cores: int, ranks: int, most: int | None) -> int:
    """Return a rank's threads: one core cannot move all that memory can."""
    return max(
        1, min(cores // ranks, most or layout.MAX_CPU_THREAD_GROUPS, layout.MAX_CPU_THREAD_GROUPS)
    )


def gpu_geometry(ranks: int, ranks_per_gpu: int, blocks: int) -> Geometry:
    channels = blocks * THREAD_GROUPS_PER_BLOCK
    tile = min(_GPU_LARGEST_TILE_BYTES, _GPU_TILES_BYTES // (ranks_per_gpu * channels))
    ll_slice = max(4 * _KIB, _power_of_two_below(32 * _KIB // ranks))
    slot_pair = (_GPU_WORKSPACE_BYTES // channels - _HEAD_BYTES) // (2 * ranks)
    room = _power_of_two_below(slot_pair - 2 * ll_slice)
    twoshot = max(_GPU_SLOT_UNIT_BYTES, min(room, _power_of_two_below(tile // ranks)))
    exchange = min(room, _GPU_EXCHANGE_SLICE_BYTES)
    cached = _power_of_two_below(_GPU_TILES_BYTES // (ranks_per_gpu * blocks * max(1, ranks - 1)))
    return Geometry(
        ranks,
        blocks,
        THREAD_GROUPS_PER_BLOCK,
        ll_slice_bytes=ll_slice,
        twoshot_slice_bytes=twoshot,
        ring_slice_bytes=min(room, max(twoshot, _GPU_RING_SLICE_BYTES)),
        exchange_slice_bytes=exchange,
        even_exchange_slice_bytes=min(exchange, cached),
        oneshot_ll_bytes=768 * _KIB // (ranks - 1) if ranks > 2 else _MIB,
        twoshot_ll_bytes=4 * _MIB // ranks if ranks > 2 else _MIB,
    )


def pinned_geometry(ranks: int, blocks: int) -> Geometry:
    channels = blocks * THREAD_GROUPS_PER_BLOCK
    slices = min(8, max(1, _PINNED_SLICES // (ranks * channels)))
    room = (_PINNED_CHANNELS_BYTES // channels - _HEAD_BYTES) // (2 * ranks) - 4 * _KIB
    slice_bytes = min(slices * _PINNED_SLICE_BYTES, room - room % _GPU_SLOT_UNIT_BYTES)
    # Polling for stamps reads the data over PCIe again and again.
    ll_limit = 32 * _KIB if ranks == 2 else 16 * _KIB // ranks
    return Geometry(
        ranks,
        blocks,
        THREAD_GROUPS_PER_BLOCK,
        ll_slice_bytes=2 * _KIB,
        twoshot_slice_bytes=slice_bytes,
        ring_slice_bytes=slice_bytes,
        exchange_slice_bytes=slice_bytes,
        even_exchange_slice_bytes=slice_bytes,
        oneshot_ll_bytes=ll_limit,
        twoshot_ll_bytes=ll_limit,
        is_pinned=True,
        staging_bytes=72 * _MIB,
    )


class Capacity(NamedTuple):
    """What a chunk of a hierarchical call must fit into."""

    box_bytes: int
    message_bytes: int  # With its envelope.
    lockstep_lanes: int


def chunk_capacity(groups: Groups, on_gpu: bool) -> Capacity:
    """It grows only in a job so large that the smallest pieces of all its ranks would not fit."""
    members, packs = max(groups.sizes), _GPU_SLOT_UNIT_BYTES
    box, trade = (
        (_GPU_BOX_BYTES, _GPU_TRADE_BYTES) if on_gpu else (_CPU_BOX_BYTES, _CPU_TRADE_BYTES)
    )
    box = max(box, members * len(groups.places) * packs, members * len(groups) * _MIN_BLOCKS_BYTES)
    message = max(
        trade // len(groups) // packs * packs, members * max(members * packs, _MIN_BLOCKS_BYTES)
    )
    return Capacity(box, layout.ENVELOPE_BYTES + message, layout.WARP_SIZE if on_gpu else 1)


def group_geometry(members: int, staging_bytes: int, is_pinned: bool) -> Geometry:
    """Return that of a group of the hierarchical path, whose one channel needs no slots."""
    return Geometry(
        members,
        blocks=1,
        thread_groups_per_block=1,
        ll_slice_bytes=0,
        twoshot_slice_bytes=0,
        ring_slice_bytes=0,
        exchange_slice_bytes=0,
        even_exchange_slice_bytes=0,
        oneshot_ll_bytes=0,
        twoshot_ll_bytes=0,
        is_pinned=is_pinned,
        staging_bytes=staging_bytes,
    )


def resident_blocks(multiprocessors: int, ranks_per_gpu: int, most: int) -> int:
    """Return a rank's blocks: those that wait for each other must all be running at once."""
    return min(most, _power_of_two_below(max(1, multiprocessors // ranks_per_gpu)))


def _power_of_two_below(number: int) -> int:
    return 1 << number.bit_length() - 1
