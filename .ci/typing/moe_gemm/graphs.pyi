# graphs/ is installed as moe_gemm.graphs, a mapping that mypy cannot read from pyproject.toml.
from graphs import Captured as Captured
from graphs import capture as capture
