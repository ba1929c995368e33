"""Reads or overrides the fused back ends' choice of tile. It is the tests' one way into that choice's internals.

Hopper's lists run from the smallest tile to the widest. `sums` says how a GEMM adds up its steps: "None" for 16 bits
or fast FP8, "Plain" for FP8 by row, and "Scaled" for FP8 by block.
"""

import functools

from moe_gemm.backends import few_tokens
from moe_gemm.backends.hopper import tile_choice as tiles
from moe_gemm.backends.hopper.cost import Shape
from moe_gemm.backends.mma import tile_choice as mma_tiles
from moe_gemm.ops import library, public
from moe_gemm.ops.call import entry

GEMM_TILES = tiles.GEMM_TILES
H100_SMS = 132


def gemm_tile(rows, groups, n, k, num_sms=None, sums="None"):
    """The tile that the shipped cost model picks for a GEMM on an H100."""
    item_bytes = 2 if sums == "None" else 1
    return tiles.for_gemm(rows, groups, n, k * item_bytes, num_sms or H100_SMS, sums)


def shipped_layer_tiles(sums="None", whole_panels=True):
    """The pairs of tiles that a gated layer's two GEMMs can take."""
    return tiles.layer_tiles(sums, True, whole_panels)


def layer_tiles(rows, experts, hidden, width, num_sms=None, sums="None"):
    """The pair that the shipped cost model picks on an H100, for a `w_in` of two halves."""
    rows, item_bytes = tiles._rounded(rows), 2 if sums == "None" else 1
    first = Shape(rows, experts, 2 * width, hidden * item_bytes)
    second = Shape(rows, experts, hidden, width * item_bytes)
    return tiles._for_shapes(first, second, num_sms or H100_SMS, sums, True, width % 64 == 0)


def with_no_plans(monkeypatch):
    """Gives a test an empty table of plans, and keeps its own plans from later tests."""
    table = functools.lru_cache(maxsize=entry.cache_parameters()["maxsize"])(entry.__wrapped__)
    for module in (library, public):
        monkeypatch.setattr(module, "entry", table)


def force_gemm_tile(monkeypatch, tile):
    monkeypatch.setattr(tiles, "for_gemm", lambda *_: tile)
    with_no_plans(monkeypatch)


def force_mma_tile(monkeypatch, name):
    """`name` is a field of the mma back end's `Tiles`. It applies to wgrad too, if wgrad can take it."""
    largest = "square" if name == "square" else "wide"
    monkeypatch.setattr(mma_tiles, "for_rows", lambda format, *_: getattr(mma_tiles.tiles_for(format), name))
    monkeypatch.setattr(mma_tiles, "square_or_wide", lambda job, *_: getattr(mma_tiles.tiles_for(job.format), largest))
    always_tiled(monkeypatch)


def always_tiled(monkeypatch):
    """Sends calls with few tokens down the tiled path too."""
    monkeypatch.setattr(few_tokens, "is_faster", lambda *_: False)
    with_no_plans(monkeypatch)


def size_few_token_blocks(monkeypatch, sms):
    """Sizes the few-token kernel's blocks as for a GPU with that many SMs."""
    for name, rule in (("first_block", few_tokens.first_block), ("second_block", few_tokens.second_block)):
        monkeypatch.setattr(few_tokens, name, lambda *arguments, rule=rule: rule(*arguments[:-1], sms))
    with_no_plans(monkeypatch)


def choose_by_rows(monkeypatch):
    """Replaces the cost model, so that the rows per group alone pick the small, the medium or the wide tile."""

    def distance(tile, shape, *_):
        size = 0 if tile.width == 64 else 2 if tile.cluster == 2 or tile.b_on_m else 1
        # The factor outweighs the cycles that a layer's estimate adds for starting a larger tile.
        return 10**6 * abs(size - sum(shape.rows > limit * shape.groups for limit in (4, 48)))

    monkeypatch.setattr(tiles, "cycles", distance)
    monkeypatch.setattr(tiles, "_for_shape", tiles._for_shape.__wrapped__)
    monkeypatch.setattr(tiles, "_for_shapes", tiles._for_shapes.__wrapped__)
    always_tiled(monkeypatch)
