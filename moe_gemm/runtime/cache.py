"""The disk cache of cubins. An entry is a SHA-256 checksum followed by the cubin, and appears atomically."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from moe_gemm.runtime import compiler

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def location() -> Path:
    """The user's cache folder, which may not exist yet."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's raises with no home)
    return Path(os.environ.get("MOE_GEMM_CACHE") or Path(base, "moe_gemm"))


def _folders() -> Iterator[Path]:
    """The user's cache, then a private temporary folder for when that one is read-only."""
    yield location()
    try:
        spare = Path(tempfile.gettempdir(), f"moe_gemm-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        status = spare.lstat()
    except OSError:
        return
    # Entries are executable code, so a folder that someone else can write to is never trusted.
    if status.st_uid == os.getuid() and not status.st_mode & 0o022:
        yield spare


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    cubin = entry[_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == entry[:_CHECKSUM_BYTES] else None


def _publish(path: Path, cubin: bytes) -> None:
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def fetch(name: str, build: Callable[[], bytes]) -> bytes:
    """Returns the entry `name`, building and storing it if it is missing or damaged."""
    for folder in _folders():
        path = folder / f"{name}.cubin"
        if (cubin := _read(path)) is not None:
            return cubin
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = path.with_suffix(".lock").open("ab")
        except OSError:
            continue
        with lock:
            # The lock only saves ranks that start together from all compiling; some file systems have none.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (cubin := _read(path)) is None:
                cubin = build()
                try:
                    _publish(path, cubin)
                except OSError as error:
                    warnings.warn(f"moe_gemm could not store a kernel in {folder}: {error}", stacklevel=2)
            return cubin
    warnings.warn("moe_gemm has no writable cache, so every process compiles; set MOE_GEMM_CACHE", stacklevel=2)
    return build()


def _name(source: str, macros: compiler.Macros, arch: str) -> str:
    return f"{Path(source).stem}-{arch}-{compiler.fingerprint(source, macros, arch)}"


def cubin(source: str, macros: compiler.Macros, arch: str) -> bytes:
    """The cubin of one kernel variant, from the cache if it is there."""

    def build() -> bytes:
        if os.environ.get("MOE_GEMM_NO_COMPILE", "0") not in ("", "0"):
            raise RuntimeError(
                f"MOE_GEMM_NO_COMPILE is set, but {location()} has no {source} for {arch} with {dict(macros)}; "
                "run `python -m moe_gemm precompile` for this model with the same package versions, or unset it"
            )
        return compiler.compile_file(source, macros, arch).cubin

    return fetch(_name(source, macros, arch), build)


def holds(source: str, macros: compiler.Macros, arch: str) -> bool:
    """Whether a sound entry is in `location()` itself. The temporary folder would not travel with a deployment."""
    return _read(location() / f"{_name(source, macros, arch)}.cubin") is not None


def store(source: str, macros: compiler.Macros, arch: str) -> None:
    """Compiles one kernel variant into `location()`, or raises `OSError`."""
    _publish(location() / f"{_name(source, macros, arch)}.cubin", compiler.compile_file(source, macros, arch).cubin)


def check_writable() -> None:
    """Creates `location()`, or raises an `OSError` that says what to do."""
    try:
        location().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=location()).close()
    except OSError as error:
        raise OSError(
            f"cannot write to {location()} ({error.strerror}); set MOE_GEMM_CACHE to another folder"
        ) from None
