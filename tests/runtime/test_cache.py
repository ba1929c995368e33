import fcntl
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moe_gemm.runtime import cache, compiler

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

FORK = multiprocessing.get_context("fork")
VARIANTS = [("setup.cu", (("N", n),), "sm_80") for n in range(4)]
CODES = [b"code %d" % n for n in range(4)]
ONE = VARIANTS[0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MOE_GEMM_NO_COMPILE", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    return tmp_path / "cache"


class Builds:
    """Takes the compiler's place where a test is about the cache, and counts its calls in every process."""

    def __init__(self, log):
        self.log, self.meanwhile = log, lambda: None
        log.touch()

    def __call__(self, source, macros, arch):
        with self.log.open("a") as file:
            file.write("x")
        self.meanwhile()
        return compiler.Build(CODES[dict(macros)["N"]], "")

    def __len__(self):
        return len(self.log.read_text())


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "compile_file", Builds(tmp_path / "builds"))
    return compiler.compile_file


@pytest.fixture
def entry(folder, builds):
    cache.cubin(*ONE)
    return next(folder.glob("*.cubin"))


def exit_codes(*targets):
    processes = [FORK.Process(target=target, daemon=True) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_missing_kernels_compile_together_after_one_line(folder, builds, caplog):
    assert cache.cubins(VARIANTS[:2]) == CODES[:2]
    caplog.clear()
    builds.meanwhile = threading.Barrier(2, timeout=30).wait
    assert cache.cubins(VARIANTS[::-1] * 2) == CODES[::-1] * 2
    assert cache.cubins(VARIANTS) == CODES
    assert cache.cubins([]) == []
    assert len(builds) == 4
    ((name, level, line),) = caplog.record_tuples
    assert (name, level) == ("moe_gemm", logging.WARNING)
    assert all(fact in line for fact in ("2 kernels", str(folder), "precompile", "warmup"))


def test_store_all_fills_the_cache_even_where_compiling_is_off(builds, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", "1")
    builds.meanwhile = threading.Barrier(4, timeout=30).wait
    assert sorted(cache.store_all(VARIANTS, jobs=4)) == VARIANTS
    assert cache.cubins(VARIANTS) == CODES


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(entry, builds, damage, monkeypatch):
    entry.write_bytes(damage(entry.read_bytes()))
    assert not cache.holds(*ONE)
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", "1")
    with pytest.raises(RuntimeError, match="has a damaged setup"):
        cache.cubin(*ONE)
    monkeypatch.delenv("MOE_GEMM_NO_COMPILE")
    assert cache.cubin(*ONE) == cache.cubin(*ONE) == CODES[0]
    assert len(builds) == 2


@pytest.mark.parametrize("what", ["entry", "folder"])
def test_unreadable_is_not_missing(entry, what, monkeypatch):
    # Permissions do not stop root, but nobody can read through a link to itself.
    path = entry if what == "entry" else entry.parent
    path.rename(path.with_name("moved"))
    path.symlink_to(path)
    with pytest.raises(OSError, match=f"cannot read {entry}"):
        cache.holds(*ONE)
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", "1")
    with pytest.raises(RuntimeError, match=f"cannot read {entry}"):
        cache.cubin(*ONE)
    monkeypatch.delenv("MOE_GEMM_NO_COMPILE")
    with pytest.warns(UserWarning, match=f"cannot read {entry}"):
        assert cache.cubin(*ONE) == CODES[0]


def test_other_users_can_read_what_is_stored(folder, builds):
    previous = os.umask(0o022)
    try:
        cache.cubin(*ONE)
        cache.store(*VARIANTS[1])
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.glob("*.cubin"))] == [0o755, 0o644, 0o644]


@pytest.mark.parametrize(("variable", "below"), [("MOE_GEMM_CACHE", ""), ("XDG_CACHE_HOME", "moe_gemm")])
def test_paths_are_expanded_and_stay_put(variable, below, tmp_path, monkeypatch):
    monkeypatch.delenv("MOE_GEMM_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/kept")
    assert cache.location() == tmp_path / "home" / "kept" / below
    monkeypatch.setenv(variable, "relative")
    for working in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(working)
        assert cache.location() == tmp_path / "relative" / below
    monkeypatch.setenv(variable, "~no-such-user/kept")
    with pytest.raises(OSError, match="which home"):
        cache.location()


@pytest.mark.parametrize("value", ["", "0", "false", "False", "NO", "off", " n "])
def test_no_compile_can_be_spelled_off(value, builds, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", value)
    assert cache.cubin(*ONE) == CODES[0]


@pytest.mark.parametrize("value", ["1", "true", "TRUE", "yes", "On", "y"])
def test_no_compile_can_be_spelled_on(value, builds, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", value)
    with pytest.raises(RuntimeError, match="has no setup"):
        cache.cubin(*ONE)
    assert len(builds) == 0


def test_an_unknown_spelling_is_refused_even_with_a_full_cache(entry, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", "maybe")
    with pytest.raises(ValueError, match="MOE_GEMM_NO_COMPILE is 'maybe'"):
        cache.cubin(*ONE)


def test_ranks_that_ask_in_any_order_build_each_kernel_once(builds):
    builds.meanwhile = lambda: time.sleep(0.1)

    def rank(step):
        assert cache.cubins(VARIANTS[::step]) == CODES[::step]

    assert exit_codes(*[lambda: rank(1), lambda: rank(-1)] * 3) == [0] * 6
    assert len(builds) == 4


def test_a_worker_forked_in_mid_compile_keeps_no_lock(folder, builds):
    compiling, started = threading.Barrier(3, timeout=30), FORK.Event()
    builds.meanwhile = lambda: (compiling.wait(), started.wait(30))
    worker = FORK.Process(target=lambda: (started.set(), time.sleep(60)))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(cache.cubins, VARIANTS[:2])
        compiling.wait()
        worker.start()
    try:
        assert result.result() == CODES[:2]
        first, second = folder.glob("*.lock")
        for path in (first, second):
            with path.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        worker.kill()


def test_an_unwritable_home_falls_back_to_a_private_folder(tmp_path, builds, monkeypatch):
    # Permissions do not stop root, but nobody can create a folder inside a file.
    (tmp_path / "home").touch()
    monkeypatch.delenv("MOE_GEMM_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache.cubin(*ONE) == cache.cubin(*ONE) == CODES[0]
    assert len(builds) == 1
    (spare,) = tmp_path.glob("moe_gemm-*")
    spare.chmod(0o777)
    with pytest.warns(UserWarning, match="no writable cache"):
        assert cache.cubin(*ONE) == CODES[0]
    assert len(builds) == 2


def test_a_daemonic_worker_compiles_and_sees_the_compilers_errors(tmp_path, monkeypatch):
    (tmp_path / "tiny.cu").write_text('extern "C" __global__ void tiny(int* out) { *out = N; }')
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)

    def work():
        first, second = cache.cubins([("tiny.cu", (("N", n),), "sm_80") for n in (1, 2)])
        assert first != second
        assert first[:4] == second[:4] == b"\x7fELF"
        with pytest.raises(RuntimeError, match='"N" is undefined'):
            cache.cubin("tiny.cu", (), "sm_80")

    assert exit_codes(work) == [0]


# It has no `__main__` guard, which a compiler's process must not need.
INTERRUPTED = """
import signal
from moe_gemm.backends import portable
from moe_gemm.runtime import cache
import torch

signal.signal(signal.SIGINT, signal.default_int_handler)
kernel = portable.kernel(torch.bfloat16, torch.bfloat16, True, False, True)
cache.cubins([(kernel.source, kernel.macros, arch) for arch in ("sm_80", "sm_86", "sm_89")])
"""


def compilers_of(parent):
    def command(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    mark = b"nvrtc_process.py\0%d\0" % parent
    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if mark in command(path)]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_ctrl_c_stops_the_program_and_its_compilers(folder):
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], stderr=subprocess.PIPE, text=True) as program:
        wait_until(lambda: compilers_of(program.pid), 120)
        program.send_signal(signal.SIGINT)
        errors = program.communicate(timeout=30)[1]
    assert errors.count("moe_gemm is compiling 3 kernels") == 1
    assert errors.endswith("KeyboardInterrupt\n")
    wait_until(lambda: not compilers_of(program.pid), 3)
    assert not list(folder.glob("*.cubin"))


def test_the_key_follows_sources_macros_and_architecture_but_no_path(tmp_path, monkeypatch):
    def key(macros=(), arch="sm_80"):
        compiler._source_digest.cache_clear()
        return compiler.fingerprint("setup.cu", macros, arch)

    original = key()
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "kernels"))
    assert key() == original
    others = {key((("A", 1),)), key(arch="sm_89")}
    with (compiler.SOURCES / "common.cuh").open("a") as header:
        header.write("\n")
    others.add(key())
    compiler._source_digest.cache_clear()
    assert len(others - {original}) == 3


def test_ctrl_c_is_seen_when_another_thread_receives_it():
    released, ended = threading.Event(), threading.Event()

    def work(_):
        time.sleep(0.2)  # The main thread is waiting by then.
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        released.wait(5)
        ended.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(cache._in_parallel(work, [("setup.cu", (), "sm_80")]))
        assert not ended.is_set()
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)
