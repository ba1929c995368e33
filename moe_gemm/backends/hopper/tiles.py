"""Chooses tiles from what the host knows: buffer shapes and the number of SMs."""

from moe_gemm.backends.hopper.variant import Operand, Tile


def for_gemm(rows: int, groups: int, n: int, k: int, sms: int) -> Tile:
    if rows <= 16 * groups or sms < 2:
        return Tile(2, 1, 64, box_rows=16)
    return Tile(2, 1, 256, "B")


def for_layer(rows: int, groups: int, hidden: int, width: int, sms: int) -> tuple[Tile, Tile]:
    if rows <= 16 * groups or sms < 2:
        return Tile(1, 2, 64, box_rows=16), Tile(2, 1, 64, box_rows=16)
    return Tile(2, 2, 128, "A", 8), Tile(2, 1, 256, "B")


def for_wgrad(rows: int, groups: int, gathered: Operand, sms: int) -> Tile:
    if gathered == "B":
        return Tile(2, 2, 128, "A" if sms > 1 else "None", 64)
    return Tile(2, 1, 256, "B" if sms > 1 else "None", 64)
