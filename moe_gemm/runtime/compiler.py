"""Turns a source file and its macros into a cubin with NVRTC. Needs neither a GPU nor a driver."""

import functools
import hashlib
import importlib.metadata
import io
import re
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the sources inside the package; a checkout has them beside it.
SOURCES = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

# Headers come from these wheels alone: a CUDA toolkit on the machine may hold a CCCL that CUTLASS cannot use.
_HEADER_FOLDERS = {
    "nvidia-cutlass": "cutlass_library/source/include",
    "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cuda-crt": "nvidia/cu13/include",
}
_OWN_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)

Macros = tuple[tuple[str, str | int], ...]


@dataclass(frozen=True)
class Build:
    """A compiled kernel. `report` is ptxas' account of registers, spills and warnings."""

    cubin: bytes
    report: str


@functools.cache
def _header_wheels() -> dict[str, importlib.metadata.Distribution]:
    try:
        return {name: importlib.metadata.distribution(name) for name in _HEADER_FOLDERS}
    except importlib.metadata.PackageNotFoundError as error:
        raise RuntimeError(
            f"moe_gemm compiles its kernels against the headers of the {error.name} wheel, which is not installed; "
            "reinstall moe_gemm with its dependencies"
        ) from None


@functools.cache
def toolchain_versions() -> dict[str, str]:
    """The versions of NVRTC and of every header wheel."""
    _, major, minor = nvrtc.nvrtcVersion()
    return {"nvrtc": f"{major}.{minor}"} | {name: wheel.version for name, wheel in _header_wheels().items()}


def header_folders() -> dict[str, Path]:
    """Where each wheel's headers should be."""
    return {name: Path(str(wheel.locate_file(_HEADER_FOLDERS[name]))) for name, wheel in _header_wheels().items()}


def _options(macros: Macros, arch: str, folders: list[str] | None) -> ProgramOptions:
    return ProgramOptions(
        arch=arch,
        std="c++17",
        device_as_default_execution_space=True,
        define_macro=["NDEBUG", *((name, str(value)) for name, value in macros)],
        include_path=folders,
        ptxas_options=["--verbose"],
        no_cache=True,  # a hit in NVRTC's own cache comes without ptxas' report
    )


@functools.cache
def _source_digest(source: str) -> bytes:
    text = (SOURCES / source).read_text(encoding="utf-8")
    return hashlib.sha256(text.encode() + b"".join(map(_source_digest, _OWN_INCLUDE.findall(text)))).digest()


def fingerprint(source: str, macros: Macros, arch: str) -> str:
    """Names everything that decides the cubin. It holds no path, so a cache can move between machines."""
    recipe = repr((_options(macros, arch, None).as_bytes("nvrtc"), toolchain_versions()))
    return hashlib.sha256(_source_digest(source) + recipe.encode()).hexdigest()[:40]


def compile_source(text: str, macros: Macros, arch: str) -> Build:
    """Compiles CUDA C++ that may include the project's kernels, CUTLASS and CCCL."""
    folders = map(str, header_folders().values())
    report = io.StringIO()
    program = Program(text, "c++", _options(macros, arch, [str(SOURCES), *folders]))
    return Build(bytes(program.compile("cubin", logs=report).code), report.getvalue().rstrip("\0"))


def compile_file(source: str, macros: Macros, arch: str) -> Build:
    """Compiles `source`, a path below the kernels folder, for an architecture such as "sm_90a"."""
    return compile_source((SOURCES / source).read_text(encoding="utf-8"), macros, arch)
