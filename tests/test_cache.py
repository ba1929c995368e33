import multiprocessing
import shutil
import tempfile
import time

import pytest

from moe_gemm.runtime import cache, compiler


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


def refuse():
    raise AssertionError("the entry was built again")


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    assert cache.fetch("k", lambda: b"first") == cache.fetch("k", refuse) == b"first"
    entry = folder / "k.cubin"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("k", lambda: b"second") == cache.fetch("k", refuse) == b"second"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_many_processes_build_once(folder):
    log = folder.parent / "builds"

    def build():
        with log.open("a") as file:
            file.write("x")
        time.sleep(0.2)
        return b"code" * 100_000

    def rank():
        assert cache.fetch("k", build) == b"code" * 100_000

    processes = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 8
    assert log.read_text() == "x"


def test_an_unwritable_home_falls_back_to_a_private_folder(tmp_path, monkeypatch):
    # Permissions do not stop root, but nobody can create a folder inside a file.
    (tmp_path / "home").touch()
    monkeypatch.delenv("MOE_GEMM_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache.fetch("k", lambda: b"code") == cache.fetch("k", refuse) == b"code"
    (spare,) = tmp_path.glob("moe_gemm-*")
    spare.chmod(0o777)
    with pytest.warns(UserWarning, match="no writable cache"):
        assert cache.fetch("k", lambda: b"own") == b"own"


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
