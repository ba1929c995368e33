"""The tiles that a GEMM can use, and the choice among them by estimated time.

A tile fits its MMA's width to the rows on the device, so a wide one wastes no arithmetic on a small group. What it
costs is the shared memory that would keep more weights in flight, and the parallelism of having fewer, larger tiles.
Each candidate is one more kernel to compile for a model, so there are few.
"""

import functools

from moe_gemm.backends.hopper.cost import Shape, cycles
from moe_gemm.backends.hopper.variant import PANEL_ROWS, MainLoop, Side, Tile
from moe_gemm.weights import LayerWeights

_SMALL = Tile(consumers=1, atoms=1, width=64)
_MEDIUM = Tile(consumers=2, atoms=1, width=128)
_WIDE = Tile(consumers=2, atoms=1, width=256, multicast="B")
_NARROW = Tile(consumers=1, atoms=1, width=128)  # For a single GEMM with too few columns to fill the GPU otherwise.
_TALL = Tile(consumers=1, atoms=1, width=256, width_step=PANEL_ROWS)
# Two atoms put a gate row and its up row in one thread, and share the scratch registers of promoted FP8 sums.
# Gathered rows cannot be multicast, so the weights are.
_SMALL_PAIR = Tile(consumers=1, atoms=2, width=64)
_MEDIUM_PAIR = Tile(consumers=2, atoms=2, width=128, width_step=8)
_WIDE_PAIR = Tile(consumers=2, atoms=2, width=128, multicast="A", width_step=8)
# With an activation, the warpgroups cannot divide a short tile's panels, so it takes as long as a full one.
_B_ON_M = Tile(consumers=2, atoms=2, width=128, width_step=128, b_on_m=True)
_SHARED_B_ON_M = Tile(consumers=2, atoms=2, width=128, multicast="B", width_step=PANEL_ROWS, b_on_m=True)
# For 4-bit weights. Each consumer decodes its own panels, so two atoms share the cost of a step.
_SPLIT = Tile(consumers=2, atoms=1, width=16, width_step=8, lines=4, splits_k=True)
_SPLIT_PAIR = Tile(consumers=2, atoms=2, width=16, width_step=8, lines=4, splits_k=True)
_SHORT = Tile(consumers=2, atoms=2, width=16, width_step=8, lines=4)  # For a K too short to be worth splitting.
_DECODING = (
    Tile(consumers=2, atoms=2, width=32, width_step=8, lines=4, splits_k=True),
    Tile(consumers=2, atoms=2, width=64, lines=2),
    Tile(consumers=2, atoms=2, width=128, lines=2),
)
_FEW_ROWS = (_SPLIT, _SPLIT_PAIR, _SHORT)
# Two consumers take all of an SM's registers, so their block cannot start beside the layer's small kernels.
_LATE_START_CYCLES = 3000

GEMM_TILES: dict[MainLoop, tuple[Tile, ...]] = {
    "None": (_SMALL, _MEDIUM, _NARROW, _WIDE),
    "Plain": (_SMALL, _MEDIUM, _WIDE_PAIR),
    "Scaled": (_SMALL, _MEDIUM, _SHARED_B_ON_M),
    "Decoded": (*_FEW_ROWS, *_DECODING),
}


def layer_tiles(sums: MainLoop, gated: bool, whole_panels: bool) -> tuple[tuple[Tile, Tile], ...]:
    """Tiles for the GEMMs that gather and for those that do not. A plan for the smaller of a pair serves both.

    `whole_panels` says that no 64 rows of gate or of up weights cross a block of scales.
    """
    if sums == "Decoded":
        return *((_SPLIT_PAIR, tile) for tile in _FEW_ROWS), *((tile, tile) for tile in _DECODING)
    firsts = (_SMALL_PAIR, _MEDIUM_PAIR, _WIDE_PAIR)
    if sums == "Scaled":
        # Requantising needs exactly one block of 128 results in a tile, and a wider one has no registers for scales.
        small, medium = (Tile(consumers=2, atoms=1 + gated, width=width) for width in (64, 112))
        firsts = (small, _B_ON_M, _B_ON_M) if whole_panels else (small, medium, medium)
    return tuple(zip(firsts, (_SMALL, _MEDIUM, GEMM_TILES[sums][-1]), strict=True))


def is_batch_invariant(tile: Tile) -> bool:
    """Whether a tile is of the family whose members all do the same arithmetic on a row, in the same order.

    A swap-AB tile of any size feeds an accumulator the slices of k one after another, and these tiles differ from that:

    - Split-K adds up two halves of k separately.
    - A `b_on_m` tile quantises the activations from FP32, where a swap-AB one first rounds them to 16 bits. Swap-AB is
      the family to keep, because it is the faster one up to about a hundred rows per group.
    - Steps of four lines pad k with other zeros than steps of two, which are the only ones that wide tiles can take.
    """
    return not tile.splits_k and not tile.b_on_m and tile.lines <= 2


def _is_usable(tile: Tile, sms: int, batch_invariant: bool) -> bool:
    return tile.cluster <= sms and (not batch_invariant or is_batch_invariant(tile))


def _rounded(rows: int) -> int:
    """Rounds to five significant bits, so that a choice holds over a range of at least 3%.

    Few different choices are then computed and cached, and `precompile`'s steps of 2% cannot miss one.
    """
    unit = 1 << max(0, rows.bit_length() - 5)
    return rows // unit * unit + unit // 2


def for_gemm(
    rows: int, groups: int, n: int, k_bytes: int, sms: int, sums: MainLoop, batch_invariant: bool = False
) -> Tile:
    return _for_shape(Shape(_rounded(rows), groups, n, k_bytes), sms, sums, batch_invariant)


@functools.lru_cache(maxsize=4096)
def _for_shape(shape: Shape, sms: int, sums: MainLoop, batch_invariant: bool) -> Tile:
    usable = [tile for tile in GEMM_TILES[sums] if _is_usable(tile, sms, batch_invariant)]
    return min(usable, key=lambda tile: cycles(tile, shape, sms, sums))


def for_layer(rows: int, layer: LayerWeights, sms: int, sums: MainLoop, batch_invariant: bool) -> tuple[Tile, Tile]:
    (groups, hidden, width), rows, item_bytes = layer.shape, _rounded(rows), 1 if layer.format.rows else 2
    gated = layer.preactivation_width > width
    whole_panels = not gated or layer.interleaved or len(layer.w_in) == 2 or width % PANEL_ROWS == 0
    first = Shape(rows, groups, layer.preactivation_width, hidden * item_bytes)
    second = Shape(rows, groups, hidden, width * item_bytes)
    return _for_shapes(first, second, sms, sums, gated, whole_panels, batch_invariant)


@functools.lru_cache(maxsize=4096)
def _for_shapes(
    first: Shape,
    second: Shape,
    sms: int,
    sums: MainLoop,
    gated: bool,
    whole_panels: bool,
    batch_invariant: bool = False,
) -> tuple[Tile, Tile]:
    def estimate(pair: tuple[Tile, Tile]) -> float:
        late_start = _LATE_START_CYCLES * (pair[1].consumers - 1)
        return cycles(pair[0], first, sms, sums) + cycles(pair[1], second, sms, sums) + late_start

    # Whole panels only allow `b_on_m` tiles in place of the medium swap-AB one, which a batch-invariant call needs.
    pairs = layer_tiles(sums, gated, whole_panels and not batch_invariant)
    return min((pair for pair in pairs if all(_is_usable(tile, sms, batch_invariant) for tile in pair)), key=estimate)


def for_thin_gemm(plan_rows: int) -> Tile:
    """For weights of about one panel, on a plan that counts tiles of so many rows. It only waits for its tokens."""
    return _SMALL if plan_rows <= _SMALL.rows else _NARROW if plan_rows <= _NARROW.rows else _TALL


def for_wgrad(gathered: Side, rows: int, sms: int) -> Tile:
    """For a result of so many rows. The gathered operand takes the narrow side, and the other one is multicast."""
    if rows <= PANEL_ROWS and gathered != "B":  # It only waits for A, so its stages hold little else.
        return Tile(consumers=2, atoms=2, width=PANEL_ROWS, width_step=PANEL_ROWS)
    if gathered == "B":
        return Tile(consumers=2, atoms=2, width=128, multicast="A" if sms > 1 else "None", width_step=PANEL_ROWS)
    return Tile(consumers=2, atoms=1, width=256, multicast="B" if sms > 1 else "None", width_step=PANEL_ROWS)


def reads_weights_once(rows: int, groups: int) -> bool:
    """Whether weights should leave L2 first. That saves 2% at one token, and costs up to 8% at 64 rows per group."""
    return rows <= 4 * groups
