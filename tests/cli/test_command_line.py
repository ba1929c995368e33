import json
import os
import subprocess
import sys

import calls
import pytest
import torch
from precompile_runs import SIZES, needed, planned, values, write_config

from moe_gemm import MoEExperts, moe_experts, quantize_fp8, use_backend
from moe_gemm.__main__ import main
from moe_gemm.backends import rows
from moe_gemm.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_GEMM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "fp8_block"])
def test_every_token_count_is_served_by_a_small_set_that_precompile_finds(quantization):
    experts = MoEExperts(32, 1024, 512, quantization=quantization, device="meta", dtype=torch.bfloat16)
    launched = planned(lambda *inputs: calls.call_of(moe_experts, *inputs, **experts.arguments()), range(1, 4097))
    assert 4 <= len(launched) <= 12
    assert launched <= needed(SIZES + f" --quantization {quantization}" * bool(quantization))


@pytest.mark.parametrize(("quantization", "block"), [("fp8_row", None), ("fp8_block", (1, 128))])
def test_tokens_that_arrive_quantised_are_served(quantization, block):
    """As `ExpertParallel` passes them."""
    experts = MoEExperts(32, 1024, 512, quantization=quantization, device="meta")

    def call(x, ids, weights):
        values, scale = quantize_fp8(x, block=block)
        options = experts.arguments() | {"x_scale": scale, "out": torch.empty_like(x)}
        return calls.call_of(moe_experts, values, ids, weights, **options)

    launched = planned(call, range(1, 5), torch.float16)
    assert launched
    assert launched <= needed(f"{SIZES} --max-tokens 4 --dtype float16 --quantization {quantization}")


def test_training_over_quantised_weights_needs_the_16_bit_layer_but_no_wgrad():
    inference, training = (
        needed(f"{SIZES} --max-tokens 16 --quantization mxfp4 {extra}") for extra in ("", "--training")
    )
    assert inference < training
    assert values(training - inference, "EPILOGUE") == {"ActivationEpilogue", "BackwardEpilogue", "LinearEpilogue"}


def test_training_adds_the_backward_kernels():
    inference, training = (needed(f"{SIZES} --max-tokens 8 {extra}") for extra in ("", "--training --main-grad --pair"))
    assert inference < training
    assert values(training - inference, "EPILOGUE") == {"BackwardEpilogue", "LinearEpilogue", "PlainEpilogue"}
    assert values(training, "OUTPUT") == {"bf16", "fp32"}


@pytest.mark.parametrize(
    ("arguments", "macro", "expected"),
    [
        ("--dtype float16", "ELEMENT", {"fp16"}),
        ("--activation relu2", "ACTIVATION", {"relu2", "void"}),
        ("--transposed --interleaved --bias", "GATE", {"Interleaved", "None"}),
        ("--grouped", "GATHERED", {"None"}),
        ("--quantization fp8_row", "PROMOTION", {"Plain"}),
        ("--quantization fp8_row --fast-accum", "PROMOTION", {"None"}),
        ("--quantization fp8_row --transposed", "PROMOTION", {"Plain"}),
        ("--quantization fp8_block --pair", "PROMOTION", {"Scaled"}),
    ],
)
def test_options_reach_the_kernels(arguments, macro, expected):
    assert values(needed(f"{SIZES} --max-tokens 2 {arguments}"), macro) == expected


def test_other_gpus_get_the_mma_kernels():
    variants = needed(f"{SIZES} --max-tokens 2 --arch sm_89 --quantization fp8_row")
    assert {(source, arch) for source, _, arch in variants} == {
        (f"{name}.cu", "sm_89") for name in ("combine", "few_tokens", "mma", "quantize", "router", "setup", "sort")
    }
    assert {dict(macros)["ELEMENT"] for source, macros, _ in variants if source == "mma.cu"} == {"bf16"}
    with use_backend("portable"):
        assert not values(needed(f"{SIZES} --max-tokens 2"), "ELEMENT")


@pytest.mark.parametrize(
    ("model_type", "changes", "arguments", "equivalent"),
    [
        ("mixtral", {"dtype": "float16"}, "--training", "--training --dtype float16"),
        ("gpt_oss", {}, "", "--transposed --interleaved --bias"),
        ("granitemoe", {}, "--quantization fp8_row", "--quantization fp8_row"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}, "", "--quantization fp8_block"),
    ],
)
def test_a_configuration_needs_what_its_layer_does(tmp_path, model_type, changes, arguments, equivalent):
    write_config(tmp_path, model_type, **changes)
    found, by_sizes = needed(f"{tmp_path} --max-tokens 4 {arguments}"), needed(f"{SIZES} --max-tokens 4 {equivalent}")
    assert found < by_sizes
    # A transformers model has its own router, and never passes tokens that are already quantised.
    unused = {"router.cu", "sort.cu", "quantize.cu"} if "fp8" in equivalent else {"router.cu"}
    assert {source for source, macros, _ in by_sizes - found if "LOGIT" not in dict(macros)} <= unused


@pytest.mark.parametrize(
    ("model_type", "changes", "arguments"),
    [
        ("mixtral", {}, "--tp 8 --ep 4 --training"),
        ("gpt_oss", {}, "--tp 8 --ep 2"),
        ("mixtral", {"quantization_config": {"quant_method": "fp8"}}, "--tp 4 --ep 4"),
        ("mixtral", {}, "--tp 4 --ep 2 --quantization fp8_row"),
    ],
)
def test_tp_and_ep_give_one_ranks_kernels(tmp_path, capsys, model_type, changes, arguments):
    _, tp, _, ep, *rest = arguments.split()
    found = needed(f"{write_config(tmp_path, model_type, **changes)} --max-tokens 16 {arguments}")
    local = {"num_local_experts": 32 // int(ep), "intermediate_size": 512 // int(tp)}
    assert "On each rank: {} experts, intermediate size {}\n".format(*local.values()) in capsys.readouterr().out
    assert found == needed(f"{write_config(tmp_path, model_type, **changes | local)} --max-tokens 16 {' '.join(rest)}")


def test_ep_covers_the_calls_of_expert_parallel():
    place = {"device": "meta", "dtype": torch.bfloat16}
    experts = MoEExperts(32, 1024, 256, **place)

    def call(x, ids, weights):
        return calls.call_of(moe_experts, x, ids, weights, expected_rows=len(x), **experts.arguments())

    launched = planned(call, range(1, 97))
    assert launched <= needed(f"{SIZES} --experts 256 --ep 8 --tp 2 --max-tokens 96")


LAYER = "Layer: 32 experts, hidden size 1024, intermediate size 512, top-k 8, swiglu, "


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_is_read_as_people_save_it(tmp_path, capsys, encoding):
    changes = {"num_local_experts": "32", "hidden_size": 1024.0, "torch_dtype": "auto"}
    file = write_config(tmp_path, "mixtral", **changes) / "config.json"
    file.write_text(file.read_text(), encoding=encoding)
    assert values(needed(f"{file} --max-tokens 1 --dtype float16"), "ELEMENT") == {"fp16"}
    assert LAYER + "float16\n" in capsys.readouterr().out


@pytest.mark.parametrize("level", ["top", "text_config"])
def test_settings_are_found_at_either_level(tmp_path, capsys, level):
    pytest.importorskip("transformers")
    text = {"num_hidden_layers": 1, "hidden_size": 1024, "num_experts": 32, "moe_intermediate_size": 512}
    config = {"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": {"depth": 1}}
    settings = {"num_experts_per_tok": 8, "dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    (config if level == "top" else text).update(settings)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert values(needed(f"{tmp_path} --max-tokens 1"), "PROMOTION") == {"Scaled"}
    assert LAYER + "float16, fp8_block weights\n" in capsys.readouterr().out
    del text["moe_intermediate_size"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"lacks text_config\.moe_intermediate_size"):
        needed(f"{tmp_path} --max-tokens 1")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, ...) for key in ("num_local_experts", "hidden_size", "intermediate_size", "num_experts_per_tok")),
        *(("num_local_experts", value) for value in (None, 0, -1, True, 2.5, "many", 10**9)),
        *(("num_experts_per_tok", value) for value in (0, 33)),
        ("num_hidden_layers", 10**9),
        ("hidden_size", 10**12),
        ("torch_dtype", "auto"),
        ("model_type", ...),
        ("quantization_config", "fp8"),
        ("quantization_config", {"quant_method": "fp8", "weight_block_size": [64, 64]}),
    ],
    ids=str,
)
def test_a_bad_or_absent_key_is_named_in_one_line(tmp_path, capsys, key, value):
    file = write_config(tmp_path, "mixtral") / "config.json"
    entries = json.loads(file.read_text()) | {key: value}
    file.write_text(json.dumps({key: value for key, value in entries.items() if value is not ...}))
    assert main(["precompile", str(file), "--check", "--max-tokens", "1"]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: ")
    assert key in message.replace(str(file), "")


@pytest.mark.parametrize("flag", ["experts", "hidden-size", "top-k", "max-tokens", "sms", "jobs", "tp", "ep"])
def test_absurd_sizes_are_refused(capsys, flag):
    with pytest.raises(SystemExit):
        main(["precompile", *SIZES.split(), f"--{flag}", str(10**12)])
    assert f"--{flag}: '{10**12}' is not a whole number from 1 to" in capsys.readouterr().err


def test_mistakes_are_named(tmp_path, capsys):
    dense = write_config(tmp_path, "llama") / "config.json"
    for arguments, message in {
        "--experts 4": "missing are --hidden-size, --intermediate-size, --top-k",
        f"{tmp_path}/absent": "does not exist",
        f"{dense}": "no routed experts",
        f"{dense} --experts 4": "one or the other",
        f"{SIZES} --ep 3": "does not divide the 32 experts",
        f"{SIZES} --tp 3": "does not divide the intermediate size, 512",
        f"{SIZES} --tp 8 --quantization fp8_block": "splits FP8 blocks",
        f"{SIZES} --main-grad --quantization fp8_row": "leave out --main-grad",
        f"{SIZES} --max-tokens 1 --check": "run again without --check",
    }.items():
        assert main(["precompile", *arguments.split()]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["precompile", "--arch", "sm_75"])
    assert "from sm_80 on" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_fills_the_cache_that_a_launch_reads(folder, monkeypatch, capsys):
    arguments = f"{SIZES} --grouped --arch sm_80 --sms 108 --max-tokens 2"
    command = ["precompile", *arguments.split(), "--jobs", "2"]
    monkeypatch.setenv("MOE_GEMM_NO_COMPILE", "1")
    with pytest.raises(RuntimeError, match="python -m moe_gemm precompile"):
        cache.cubin(rows.SETUP.source, rows.SETUP.macros, "sm_80")
    assert main(command) == 0
    assert "[3/3]" in capsys.readouterr().out  # The setup kernel, and one for each GEMM.
    assert [cache.cubin(*variant)[:4] for variant in needed(arguments)] == [b"\x7fELF"] * 3
    assert main(command) == main([*command, "--check"]) == 0
    assert "Compiling" not in capsys.readouterr().out
    next(folder.glob("*.cubin")).write_bytes(b"damaged")
    assert main([*command, "--check"]) == 1


def test_precompile_refuses_a_cache_that_it_cannot_write(folder, capsys):
    folder.touch()
    assert main(["precompile", *SIZES.split(), "--max-tokens", "1"]) == 1
    assert "set MOE_GEMM_CACHE" in capsys.readouterr().err


DEPLOYMENT = f"""
import torch
from moe_gemm import MoEExperts, MoELayer, Router, check_errors
from moe_gemm.__main__ import main

assert main("precompile {SIZES} --training --jobs 12".split()) == 0
where = dict(device="cuda", dtype=torch.bfloat16)
layer = MoELayer(Router(32, 1024, 8, **where), MoEExperts(32, 1024, 512, **where))
for tokens in [*range(300), *range(300, 4097, 61), 20_000]:
    x = torch.randn(tokens, 1024, **where, requires_grad=True)
    layer(x).sum().backward()
    with torch.no_grad():
        layer(x)
check_errors()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_precompiled_deployment_never_compiles():
    result = subprocess.run(
        [sys.executable, "-c", DEPLOYMENT],
        env=os.environ | {"MOE_GEMM_NO_COMPILE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
