"""The disk cache of cubins: where it is, and how the kernels that it lacks get compiled."""

import contextlib
import functools
import logging
import os
import queue
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from moe_gemm.runtime import cache_files, compiler

Variant = tuple[str, compiler.Macros, str]  # source, macros and architecture: what one entry is made from
_Result = TypeVar("_Result")

_MOST_DEFAULT_JOBS = 16  # A compile takes hundreds of MB, and a container can see far more cores than it may use.
_OFF = ("", "0", "false", "f", "no", "n", "off")
_ON = ("1", "true", "t", "yes", "y", "on")
_log = logging.getLogger("moe_gemm")


@functools.cache
def _anchored(folder: Path) -> Path:
    """Remembers what a relative path meant at first, so that the cache does not move with `os.chdir`."""
    return folder.absolute()


def location() -> Path:
    """The user's cache folder, which may not exist yet. Raises `OSError` if it is in a home that is not known."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe_gemm")
    folder = Path(os.environ.get("MOE_GEMM_CACHE") or default)
    try:
        return _anchored(folder.expanduser())
    except RuntimeError:
        raise OSError(f"cannot tell which home {folder} is in; set MOE_GEMM_CACHE to an absolute path") from None


# A relative path that is already set counts from the working directory at import.
with contextlib.suppress(OSError):
    location()


def may_compile() -> bool:
    """Reads MOE_GEMM_NO_COMPILE, and raises `ValueError` for a value that means neither on nor off."""
    value = os.environ.get("MOE_GEMM_NO_COMPILE", "")
    if (word := value.strip().lower()) not in _OFF + _ON:
        raise ValueError(f"MOE_GEMM_NO_COMPILE is {value!r}; set it to 1, true, yes or on, or to 0, false, no or off")
    return word in _OFF


def _folders() -> Iterator[Path]:
    """The user's cache, then a private temporary folder for when that one is read-only."""
    with contextlib.suppress(OSError):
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


def _create(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def _writable_folder() -> Path | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            _create(folder)
            return folder
    return None


def _file_name(variant: Variant) -> str:
    source, _, arch = variant
    return f"{Path(source).stem}-{arch}-{compiler.fingerprint(*variant)}.cubin"


def _find(variant: Variant, unreadable: list[OSError]) -> bytes | None:
    for folder in _folders():
        try:
            if (found := cache_files.read(folder / _file_name(variant))) is not None:
                return found
        except OSError as error:
            unreadable.append(error)
    return None


def _build(variant: Variant, folder: Path | None) -> bytes:
    if folder is None:
        return compiler.compile_file(*variant).cubin
    path = folder / _file_name(variant)
    # A thread holds one lock at most and waits for no other meanwhile, so ranks that start together cannot deadlock.
    with cache_files.locked(path):
        with contextlib.suppress(OSError):
            if (found := cache_files.read(path)) is not None:
                return found
        built = compiler.compile_file(*variant).cubin
        try:
            cache_files.publish(path, built)
        except OSError as error:
            warnings.warn(f"moe_gemm could not store a kernel in {folder}: {error}", stacklevel=2)
        return built


def _interruptible_get(results: queue.SimpleQueue[_Result]) -> _Result:
    """A Ctrl-C that arrives just before a wait, or in another thread, does not end it. So each wait is short."""
    while True:
        with contextlib.suppress(queue.Empty):
            return results.get(timeout=0.1)


def _in_parallel(
    work: Callable[[Variant], _Result], variants: Collection[Variant], jobs: int | None = None
) -> Iterator[tuple[Variant, _Result]]:
    """Yields results as they come. After an error or Ctrl-C it starts nothing more, and waits for nothing.

    The threads only wait for compilers' processes. They are not a `ThreadPoolExecutor`'s, which would hold up the
    interpreter's exit, and which refuses work from a serving thread that has outlived the main one.
    """
    # The GEMMs have the most macros and take the longest, so they are taken first, from the end of this list.
    waiting = sorted(variants, key=lambda variant: len(variant[1]))
    finished: queue.SimpleQueue[tuple[Variant, _Result] | BaseException] = queue.SimpleQueue()

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while variant := waiting.pop():
                try:
                    finished.put((variant, work(variant)))
                except BaseException as error:
                    finished.put(error)
                    return

    try:
        for _ in range(min(len(variants), jobs or min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_JOBS))):
            threading.Thread(target=serve, name="moe_gemm compiler", daemon=True).start()
        for _ in variants:
            if isinstance(result := _interruptible_get(finished), BaseException):
                raise result
            yield result
    finally:
        waiting.clear()


def _refusal(variant: Variant, unreadable: list[OSError]) -> RuntimeError:
    if unreadable:
        return RuntimeError(f"MOE_GEMM_NO_COMPILE is set, and moe_gemm {unreadable[0]}")
    source, macros, arch = variant
    state = "a damaged" if (location() / _file_name(variant)).exists() else "no"
    return RuntimeError(
        f"MOE_GEMM_NO_COMPILE is set, but {location()} has {state} {source} for {arch} with {dict(macros)}; "
        "run `python -m moe_gemm precompile` for this model with the same package versions, or unset it"
    )


def cubins(variants: Sequence[Variant], later: Callable[[], Iterable[Variant]] = tuple) -> list[bytes]:
    """The cubin of each variant. Those that the cache lacks are compiled in parallel, after one line in the log.

    If there are any, `later` is asked what else will soon be needed, and that is compiled at the same time.
    """
    allowed = may_compile()
    unreadable: list[OSError] = []
    found = {variant: code for variant in variants if (code := _find(variant, unreadable)) is not None}
    if missing := [variant for variant in dict.fromkeys(variants) if variant not in found]:
        if not allowed:
            raise _refusal(missing[0], unreadable)
        missing += [variant for variant in set(later()) - set(variants) if _find(variant, unreadable) is None]
        if unreadable:
            warnings.warn(f"moe_gemm is compiling because it {unreadable[0]}", stacklevel=2)
        if (folder := _writable_folder()) is None:
            warnings.warn("moe_gemm has no writable cache, so every process compiles; set MOE_GEMM_CACHE", stacklevel=2)
        # WARNING is the lowest level that shows in a program that has not configured logging.
        _log.warning(
            "moe_gemm is compiling %s, %s. `python -m moe_gemm precompile` or moe_gemm.warmup() avoids this pause.",
            "1 kernel" if len(missing) == 1 else f"{len(missing)} kernels",
            f"to be cached in {folder}" if folder else "with no cache",
        )
        found.update(_in_parallel(functools.partial(_build, folder=folder), missing))
    return [found[variant] for variant in variants]


def cubin(source: str, macros: compiler.Macros, arch: str) -> bytes:
    """The cubin of one kernel variant, from the cache if it is there."""
    return cubins([(source, macros, arch)])[0]


def holds(source: str, macros: compiler.Macros, arch: str) -> bool:
    """Whether a sound entry is in `location()` itself. The temporary folder would not travel with a deployment.

    Raises `OSError` if the entry or the folder cannot be read, which is not the same as being absent.
    """
    return cache_files.read(location() / _file_name((source, macros, arch))) is not None


def store(source: str, macros: compiler.Macros, arch: str) -> None:
    """Compiles one kernel variant into `location()`, or raises `OSError`. Calls from threads run in parallel."""
    path = location() / _file_name((source, macros, arch))
    cache_files.publish(path, compiler.compile_file(source, macros, arch).cubin)


def store_all(variants: Collection[Variant], jobs: int | None = None) -> Iterator[Variant]:
    """Stores the variants, `jobs` at a time (by default one for each core), and yields each when it is done."""
    check_writable()
    for variant, _ in _in_parallel(lambda variant: store(*variant), variants, jobs):
        yield variant


def check_writable() -> None:
    """Creates `location()`, or raises an `OSError` that says what to do."""
    folder = location()
    try:
        _create(folder)
    except OSError as error:
        raise OSError(f"cannot write to {folder} ({error.strerror}); set MOE_GEMM_CACHE to another folder") from None
