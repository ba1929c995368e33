"""Which decoder a kernel needs for 4-bit weights, and how their scales lie in memory."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch

from moe_gemm.backends.structs import ELEMENTS, PackedScales
from moe_gemm.formats.base import Operand
from moe_gemm.formats.four_bit import FourBit
from moe_gemm.formats.table import FORMATS

SCALE_VECTOR_BYTES = 16  # The tiled kernels copy scales in aligned vectors of this size.


class Decoding(NamedTuple):
    """A decoder in kernels/formats/, and how the scales are stored. The default is for weights that need none."""

    decoder: str = "NoDecoder"
    scale: torch.dtype = torch.uint8
    group: int = 0  # the weights that share a scale; 0 for a whole row
    has_zeros: bool = False
    straddles: bool = False  # whether the scales or zero points that a kernel copies together can lie in two vectors
    ends_mid_vector: bool = False  # whether their tensor ends within one

    def macros(self) -> dict[str, str | int]:
        """Those that name the decoder and its `Storage`."""
        stored: dict[str, str | int] = {"SCALE": ELEMENTS[self.scale], "GROUP": self.group}
        return {"DECODER": self.decoder, **stored, "HAS_ZEROS": int(self.has_zeros)}


def storage(w: Operand) -> Decoding:
    """How the weights are stored. The gate's and the up projection's must agree on it to share a kernel."""
    format = cast(FourBit, FORMATS[w.format])
    is_whole_row = format.has_choice_of_group and w.scale.shape[2] == 1
    return Decoding(
        w.format.capitalize(), w.scale.dtype, 0 if is_whole_row else format.group_size(w), w.zero is not None
    )


def decoding(w: Operand, parts: Sequence[PackedScales]) -> Decoding:
    """How weights like `w` are stored, and how the scales of all a launch's parts lie among the copied vectors."""
    fields = [field for part in parts for field in (part.scales, part.zeros) if field.data]
    return storage(w)._replace(
        straddles=any(start % SCALE_VECTOR_BYTES for f in fields for start in (f.data, f.group_stride, f.row_stride)),
        ends_mid_vector=any(field.end % SCALE_VECTOR_BYTES for field in fields),
    )
