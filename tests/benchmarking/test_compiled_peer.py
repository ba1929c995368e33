"""The peer that torch.compile builds is really compiled, once for each shape."""

import pytest
import torch
from benchmark_cases import CPU, TINY

from benchmarks import __main__ as command
from benchmarks import workloads


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Dynamo traces as usual, but its graphs run without Inductor. Returns each one's Inductor options."""
    graphs = []

    def compile_fx(graph, inputs, config_patches, **_):
        assert all(isinstance(each, torch.Tensor) for each in inputs)  # A dynamic size would be an input too.
        graphs.append(config_patches)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compiler.reset()
    yield graphs
    torch.compiler.reset()


def run_compiled_suite(monkeypatch, *token_counts):
    monkeypatch.setitem(workloads.MODELS, "tiny", TINY)
    argv = ["decode-compiled", "--models", "tiny", "--tokens", *map(str, token_counts)]
    return command.run(command.parse_arguments(argv), CPU, {"GPU": "none"})


def test_the_compiled_peer_is_compiled_once_for_each_of_many_shapes(clock, compiled_graphs, monkeypatch):
    shapes = torch._dynamo.config.recompile_limit + 2
    assert run_compiled_suite(monkeypatch, *range(1, shapes + 1)) == 0
    assert [options["coordinate_descent_tuning"] for options in compiled_graphs] == [True] * shapes


def test_the_compiled_peer_fails_past_dynamos_last_limit(clock, compiled_graphs, monkeypatch, capsys):
    with torch._dynamo.config.patch(accumulated_recompile_limit=1):
        assert run_compiled_suite(monkeypatch, 1, 4) == 1
    assert len(compiled_graphs) == 1
    assert "decode-compiled tiny 4: FailOnRecompileLimitHit" in capsys.readouterr().out


def test_the_compiled_peer_fails_if_compiling_is_switched_off(clock, monkeypatch, capsys):
    with torch.compiler.set_stance("force_eager"):
        assert run_compiled_suite(monkeypatch, 1) == 1
    assert "left batched_mm eager" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.gpu
def test_what_a_worker_tunes_ahead_is_found_in_inductors_cache(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(workloads.MODELS, "tiny", TINY)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    assert command.main(["decode-compiled", "--models", "tiny", "--runs", "1"]) == 0
    counts = torch._dynamo.utils.counters["inductor"]  # Inductor's first use in a process replaces this object.
    # This process compiles the first of the two cases, and a worker the other.
    assert (counts["fxgraph_cache_miss"], counts["fxgraph_cache_hit"]) == (1, 1)
