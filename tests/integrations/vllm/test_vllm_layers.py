"""vLLM's own loader builds each model, and its expert layers are compared with float64."""

import contextlib
import dataclasses
import gc
import importlib.util
import logging
import os
import re

import pytest
import torch
from vllm_checkpoints import ENVIRONMENT, EXPERTS, LAYOUTS, checkpoint_of, model_of

import moe_gemm
from support import assert_rows_close, experts_float64, randn

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM; `make integrations` installs it", allow_module_level=True)
os.environ.update(ENVIRONMENT)

from vllm import EngineArgs, ModelRegistry, distributed, envs
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.model_loader import ShardedStateLoader, get_model, get_model_loader, reload
from vllm.platforms import current_platform
from vllm.v1.worker import workspace

from moe_gemm.integrations.vllm import parameters, startup, support
from moe_gemm.integrations.vllm.method import Method
from moe_gemm.ops import call
from moe_gemm.runtime.device import described

DEVICE = torch.device(current_platform.device_type)
if DEVICE.type == "cpu":
    importlib.import_module("vllm.v1.worker.cpu_worker")  # It stands in for the accelerator calls of vLLM's loader.
H100 = described((9, 0), 132)
GPT_OSS = {"activation": moe_gemm.Activation("swiglu", alpha=1.702, limit=7, up_offset=1), "interleaved": True}
EACH_FORMAT = [None, "fp8 block", "ct fp8 by channel", "ct int4 asymmetric", "gpt-oss", "ct nvfp4"]
EACH_CONVERSION = ["modelopt fp8", "gptq", "ct int4 asymmetric", "ct nvfp4"]


@pytest.fixture(scope="module", autouse=True)
def _models_inspected_in_this_process():
    for name in ("Qwen3MoeForCausalLM", "GptOssForCausalLM", "Llama4ForCausalLM", "Qwen3ForCausalLM"):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a folder as a worker does, and returns the model. The lines that moe_gemm logs go to `load.lines`."""

    def load(folder, **arguments):
        given = {"skip_tokenizer_init": True, "max_model_len": 64, "enforce_eager": True, "dtype": "bfloat16"}
        load.config = config = EngineArgs(model=str(folder), **given | arguments).create_engine_config()
        stack.enter_context(set_current_vllm_config(config))
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, (tmp_path / "ranks").as_uri(), 0, "gloo")
            distributed.initialize_model_parallel()
            workspace.init_workspace_manager(DEVICE)
        return get_model(vllm_config=config)

    load.lines = []
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # vLLM's collections take longer than loading a tiny model.
    monkeypatch.setattr(startup.logger, "log", lambda level, _, line: load.lines.append((level, line)))
    with contextlib.ExitStack() as stack:
        yield load
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def layer_of(model):
    return next(module for module in model.modules() if isinstance(module, RoutedExperts))


def weights_of(twin):
    """The keywords of `experts_float64` for a transformers model's first expert layer."""
    experts = next(module for name, module in twin.named_modules() if name.endswith(".experts"))
    weights = {"w_in": experts.gate_up_proj, "w_out": experts.down_proj}
    if twin.config.model_type == "qwen3_moe":
        return {name: w.to(DEVICE) for name, w in weights.items()}
    weights = {name: w.mT.to(DEVICE) for name, w in weights.items()}
    if twin.config.model_type == "llama4_text":
        return weights | {"weights_on_input": True}
    biases = {"w_in_bias": experts.gate_up_proj_bias, "w_out_bias": experts.down_proj_bias}
    return weights | {name: bias.to(DEVICE) for name, bias in biases.items()} | GPT_OSS


def routing(layer, tokens, experts=EXPERTS):
    """The last token is a graph's padding."""
    weights, ids = torch.rand(tokens, experts, device=DEVICE).topk(layer.top_k)
    ids[-1] = -1
    return randn(tokens, layer.moe_config.hidden_dim, device=DEVICE, dtype=layer.params_dtype), ids.int(), weights


@torch.inference_mode()
def run(load, layer, x, ids, weights):
    with set_forward_context(None, load.config):
        return layer.quant_method.apply(layer, x.clone(), weights, ids, None, None)


def assert_close(layer, actual, expected):
    if layer.quant_method.scheme.format.startswith("fp8"):  # The rows are rounded to FP8 too.
        assert_rows_close(actual, expected, 2, torch.float8_e4m3fn)
    else:
        assert_rows_close(actual, expected, 4, torch.bfloat16)


def assert_computes(load, layer, twin):
    assert isinstance(layer.quant_method, Method)
    for tokens in (2, 19):
        x, ids, weights = routing(layer, tokens)
        assert_close(layer, run(load, layer, x, ids, weights), experts_float64(x, ids, weights, **weights_of(twin)))


def storages(module):
    return {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in module.parameters()}


@pytest.mark.parametrize("layout", [None, "gpt-oss", *LAYOUTS])
def test_every_checkpoint_layout_runs_from_the_memory_that_it_was_loaded_into(tmp_path, load, monkeypatch, layout):
    loaded, process = {}, Method.process_weights_after_loading
    monkeypatch.setattr(
        Method, "process_weights_after_loading", lambda m, it: loaded.update(storages(it)) or process(m, it)
    )
    monkeypatch.setattr(parameters, "_CHUNK_BYTES", 3 * 2**16)  # Three experts of the first projection, and then one.
    checkpoint = checkpoint_of(tmp_path, layout, width=384 if layout != "gpt-oss" else 96)
    layer = layer_of(load(checkpoint.folder))
    assert_computes(load, layer, checkpoint.twin())
    held = storages(layer)
    assert loaded.items() <= held.items()
    assert call.describe(layer.quant_method.arguments(layer).values(), [], [], []), "each call would be planned anew"
    assert sum(held.values()) < 1.06 * sum(loaded.values())  # Zero points are unpacked, and FP8 scales go to each row.
    ((level, line),) = load.lines
    assert level == logging.INFO
    assert f"moe_gemm runs model.layers.{{0}}.mlp.experts ({checkpoint.format or '16-bit'})" in line


@pytest.mark.parametrize("layout", ["gptq by 64", "awq"])
def test_the_method_for_sizes_that_marlin_refuses(tmp_path, load, monkeypatch, layout):
    monkeypatch.setattr(AutoAWQConfig, "get_min_capability", lambda *_: -1)  # That of a CPU.
    checkpoint = checkpoint_of(tmp_path, layout, hidden_size=192)
    layer = layer_of(load(checkpoint.folder, dtype="float16"))
    assert type(layer.quant_method).__name__ == "MoeWNA16Method"
    assert_computes(load, layer, checkpoint.twin())


@pytest.mark.parametrize("format", ["fp8_row", "fp8_block", "mxfp4", "nvfp4", "int4"])
def test_what_quantize_experts_saves(tmp_path, load, format):
    model = model_of()
    moe_gemm.integrations.transformers.quantize_experts(model, format)
    model.save_pretrained(tmp_path)
    layer = layer_of(load(tmp_path))
    x, ids, weights = routing(layer, 19)
    expected = model.model.layers[0].mlp.experts.quantized.to(DEVICE)(x, ids, weights)
    assert layer.quant_method.scheme.format == format
    assert_rows_close(run(load, layer, x, ids, weights), expected, 2)


def test_weights_on_the_input(tmp_path, load):
    checkpoint = checkpoint_of(tmp_path, kind="llama4_text", num_experts_per_tok=1)
    layer = layer_of(load(checkpoint.folder))
    assert_computes(load, layer, checkpoint.twin())
    layer.quant_method.has_dispatcher = True  # vLLM's modular kernel then applies them itself.
    assert_computes(load, layer, checkpoint.twin())


class QuantizingTransport:
    """Sends FP8 rows with scales in vLLM's shapes. vLLM's own quantising op is missing from its CPU build."""

    def prepare(self, a1, topk_weights, topk_ids, num_experts, expert_map, on_input, quant_config, defer_input_quant):
        plain = type(quant_config).make()
        rows, _, *others = super().prepare(a1, topk_weights, topk_ids, num_experts, expert_map, on_input, plain)
        if defer_input_quant or not quant_config.is_quantized:
            return rows, None, *others
        values, scale = moe_gemm.quantize_fp8(rows, block=quant_config.block_shape and (1, 128))
        return values, scale if quant_config.block_shape else scale[..., None], *others


class Standard(QuantizingTransport, MoEPrepareAndFinalizeNoDPEPModular): ...


class Batched(QuantizingTransport, BatchedPrepareAndFinalize): ...


def attach(layer, transport):
    if transport != "none":
        layer.quant_method.attach(Standard() if transport == "standard" else Batched(64, EXPERTS, 1, 0))
        layer.quant_method.has_dispatcher = True


@pytest.mark.parametrize("transport", ["none", "standard", "batched"])
@pytest.mark.parametrize("layout", EACH_FORMAT)
def test_a_rank_with_half_of_the_experts(tmp_path, load, monkeypatch, layout, transport):
    """Its calls also need no kernel on an H100 beyond those of start-up."""
    checkpoint = checkpoint_of(tmp_path, layout)
    layer, weights = layer_of(load(checkpoint.folder)), weights_of(checkpoint.twin())
    layer._expert_map = torch.tensor([*range(EXPERTS), *[-1] * EXPERTS], dtype=torch.int32, device=DEVICE)
    layer.global_num_experts = 2 * EXPERTS
    attach(layer, transport)
    planner, plan = call.Planner(H100, training=False), call.Planned.__init__

    def plan_for_both(planned, given):
        planner(given.on_meta())
        plan(planned, given)

    monkeypatch.setattr(call.Planned, "__init__", plan_for_both)
    call.entry.cache_clear()
    for tokens in (2, 9, 64):
        x, ids, topk_weights = routing(layer, tokens, 2 * EXPERTS)
        actual = run(load, layer, x, ids, topk_weights)
        assert_close(layer, actual, experts_float64(x, ids, topk_weights, **weights))
    assert len(planner.kernels) >= 2
    assert planner.kernels <= startup.kernels_of([layer], H100)


@pytest.mark.parametrize("layout", ["fp8 block", "ct int4"])
def test_batch_invariant_mode(tmp_path, load, monkeypatch, layout):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = layer_of(load(checkpoint_of(tmp_path, layout).folder))
    x, ids, weights = routing(layer, 40)
    assert layer.quant_method.arguments(layer)["batch_invariant"]
    assert torch.equal(run(load, layer, x[3:4], ids[3:4], weights[3:4]), run(load, layer, x, ids, weights)[3:4])


def load_weights(load, model, checkpoint):
    config = load.config.model_config
    config.model = str(checkpoint.folder)
    loader = get_model_loader(dataclasses.replace(load.config.load_config, load_format="auto"))
    model.load_weights(loader.get_all_weights(config, model))


def reload_layerwise(load, model, checkpoint):
    reload.initialize_layerwise_reload(model)
    load_weights(load, model, checkpoint)
    reload.finalize_layerwise_reload(model, load.config.model_config)


@pytest.fixture
def _dense_weights_kept(monkeypatch):
    """vLLM's CPU build packs them and empties their parameters, which can then be neither saved nor loaded into."""
    monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", lambda *_: None)


@pytest.mark.usefixtures("_dense_weights_kept")
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("layout", [None, "fp8 block", "modelopt fp8", "awq", "ct int4 asymmetric", "ct nvfp4"])
def test_an_update_of_the_weights_keeps_their_addresses(tmp_path, load, monkeypatch, layout, mode):
    if mode == "direct" and "VLLM_RELOAD_MODE" not in envs.environment_variables:
        pytest.skip("this vLLM has no direct reload")
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = (checkpoint_of(tmp_path / name, layout) for name in ("first", "second"))
    model = load(first.folder)
    layer, config = layer_of(model), load.config
    before, loader = storages(layer), get_model_loader(config.load_config)
    config.model_config.model = str(second.folder)
    if hasattr(loader, "reload_model"):
        loader.reload_model(config, config.model_config, model)
    else:
        reload_layerwise(load, model, second)
    assert storages(layer) == before
    assert_computes(load, layer, second.twin())


@pytest.mark.usefixtures("_dense_weights_kept")
@pytest.mark.parametrize("layout", [None, "fp8 block", *EACH_CONVERSION])
def test_loading_straight_into_a_running_model_is_right_or_refused(tmp_path, load, layout):
    first, second = (checkpoint_of(tmp_path / name, layout) for name in ("first", "second"))
    layer = layer_of(model := load(first.folder))
    shapes = {name: (p.shape, p.dtype) for name, p in layer.named_parameters()}
    layer.quant_method.process_weights_after_loading(layer)  # Trainers call it after updates, even of other layers.
    assert_computes(load, layer, first.twin())
    if layout in EACH_CONVERSION:
        with pytest.raises(RuntimeError, match=r"moe_gemm has converted .*experts\.w.* Use vLLM's reload_weights"):
            load_weights(load, model, second)
        reload_layerwise(load, model, second)
    else:
        load_weights(load, model, second)
    assert {name: (p.shape, p.dtype) for name, p in layer.named_parameters()} == shapes
    assert_computes(load, layer, second.twin())


@pytest.mark.usefixtures("_dense_weights_kept")
@pytest.mark.parametrize("layout", [None, "ct mxfp4", *EACH_CONVERSION])
def test_a_dummy_start_takes_weights_that_a_sharded_state_then_keeps(tmp_path, load, monkeypatch, layout):
    # vLLM cannot load the scales that it saves for a quantised model's attention.
    keep = ShardedStateLoader._filter_subtensors
    without_scales = staticmethod(lambda state: {key: t for key, t in keep(state).items() if ".attn." not in key})
    monkeypatch.setattr(ShardedStateLoader, "_filter_subtensors", without_scales)
    checkpoint = checkpoint_of(tmp_path, layout)
    model = load(checkpoint.folder, load_format="dummy")
    reload_layerwise(load, model, checkpoint)
    ShardedStateLoader.save_model(model, str(checkpoint.folder))
    layer = layer_of(load(checkpoint.folder, load_format="sharded_state"))
    assert "w_out_bias" not in layer.quant_method.arguments(layer)
    assert_computes(load, layer, checkpoint.twin())


@pytest.mark.usefixtures("_dense_weights_kept")
def test_a_sharded_state_keeps_biases_that_only_the_checkpoint_declares(tmp_path, load):
    checkpoint = checkpoint_of(tmp_path, "gptq")
    if not hasattr(layer_of(load(checkpoint.folder)), "w2_bias"):
        pytest.skip("this vLLM does not load them")
    bias = randn(EXPERTS, 256, device="cpu", dtype=torch.bfloat16)
    checkpoint.state |= {f"model.layers.0.mlp.experts.{i}.down_proj.bias": row for i, row in enumerate(bias)}
    model = load(checkpoint.write())
    ShardedStateLoader.save_model(model, str(checkpoint.folder))
    layer = layer_of(load(checkpoint.folder, load_format="sharded_state"))
    x, ids, weights = routing(layer, 9)
    expected = experts_float64(x, ids, weights, **weights_of(checkpoint.twin()), w_out_bias=bias.to(DEVICE))
    assert_close(layer, run(load, layer, x, ids, weights), expected)


@pytest.mark.parametrize("layout", ["ct fp8 by tensor", "ct int4 asymmetric", "ct nvfp4"])
def test_the_load_balancer_moves_whole_experts(tmp_path, load, layout):
    checkpoint = checkpoint_of(tmp_path, layout)
    layer = layer_of(load(checkpoint.folder))
    assert layer.quant_method.supports_eplb
    for rows in layer.get_expert_weights():
        rows.data.copy_(rows.data[[*range(1, EXPERTS), 0]])
    x, ids, weights = routing(layer, 9)
    moved = {name: w.roll(-1, 0) for name, w in weights_of(checkpoint.twin()).items()}
    assert_close(layer, run(load, layer, x, ids, weights), experts_float64(x, ids, weights, **moved))


def test_one_line_says_which_layers_stay_vllms_and_why(tmp_path, load, monkeypatch):
    check = support.check_layer

    def check_layer(layer, **options):
        layer.swiglu_alpha = 1.5 if ".2." in layer.layer_name else None
        check(layer, **options)

    monkeypatch.setattr(support, "check_layer", check_layer)
    model = load(checkpoint_of(tmp_path, num_hidden_layers=4).folder)
    assert [isinstance(layer_of(block).quant_method, Method) for block in model.model.layers] == [1, 1, 0, 1]
    assert load.lines == [
        (
            logging.WARNING,
            "3 of 4 expert layers of Qwen3MoeForCausalLM are on moe_gemm. "
            "moe_gemm runs model.layers.{0-1,3}.mlp.experts (16-bit). "
            "vLLM keeps model.layers.{2}.mlp.experts: its activation, silu, has alpha=1.5.",
        )
    ]


def test_weights_that_another_process_has_rearranged_stay_vllms(tmp_path, load):
    layer = layer_of(load(checkpoint_of(tmp_path).folder))
    assert not layer.quant_method.supports_pre_processed_weights
    load.config.load_config.load_format = "ipc_cache"
    assert not isinstance(layer._get_quant_method(layer.layer_name, None, layer.moe_config), Method)
    assert "weight cache" in layer.moe_gemm_refusal


@pytest.mark.parametrize(("layout", "share"), [("ct mxfp4", 48), ("modelopt nvfp4", 24)])
def test_a_share_that_splits_a_group_stays_vllms(tmp_path, load, layout, share):
    layer = layer_of(load(checkpoint_of(tmp_path, layout).folder))
    layer.moe_config.intermediate_size_per_partition = share
    with contextlib.suppress(NotImplementedError, ValueError):  # vLLM's CPU build may have no kernel either.
        assert not isinstance(layer._get_quant_method(layer.layer_name, layer.quant_config, layer.moe_config), Method)
    assert f"this rank's {share} intermediate columns split" in layer.moe_gemm_refusal


def test_a_model_without_experts_says_so(tmp_path, load):
    from small_models import small_model

    small_model("qwen3", head_dim=32).save_pretrained(tmp_path)
    load(tmp_path)
    assert load.lines == [
        (logging.WARNING, "moe_gemm runs nothing in Qwen3ForCausalLM: it has no layer of vLLM's RoutedExperts.")
    ]


@pytest.mark.parametrize(
    ("capability", "changes", "reason"),
    [
        ((9, 0), {"hidden_dim": 100}, "on the hopper back end, the layer runs unfused; H, I .* multiples of 8"),
        ((8, 0), {"hidden_dim": 100}, "on the mma back end, the layer runs unfused"),
        ((9, 0), {"num_local_experts": 5000}, "4096"),
        ((9, 0), {"is_lora_enabled": True}, "LoRA"),
        ((9, 0), {"moe_backend": "triton"}, "--moe-backend asks for triton"),
        ((9, 0), {"in_dtype": torch.float32}, "float32"),
    ],
)
def test_reasons_to_leave_a_layer(tmp_path, load, monkeypatch, capability, changes, reason):
    layer = layer_of(load(checkpoint_of(tmp_path).folder))
    monkeypatch.setattr(
        moe_gemm.backends.choice,
        "_usable",
        lambda _, usable=moe_gemm.backends.choice._usable: usable(described(capability, 108)),
    )
    layer.moe_config = dataclasses.replace(layer.moe_config, **changes)
    with contextlib.suppress(NotImplementedError, ValueError):  # vLLM's CPU build may have no kernel either.
        assert not isinstance(layer._get_quant_method(layer.layer_name, None, layer.moe_config), Method)
    assert re.search(reason, layer.moe_gemm_refusal)
