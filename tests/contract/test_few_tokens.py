"""Calls of up to eight tokens, which a GPU runs in two launches."""

import functools
import itertools

import calls
import pytest
import torch
from any_format import assert_is_right, layer_in, tokens_in
from cuda.bindings import driver
from four_bit_problems import fast_path, layer_problem, tokens_for
from four_bit_weights import LAYER_ROUNDINGS, RECIPES, allow_dequantising, exact, inside_junk, with_fields
from layers import CLAMPED, FORMS, make_layer, make_tokens
from tile_choice import size_few_token_blocks, with_no_plans
from torch.utils import _pytree as pytree

from moe_gemm import Quantized, moe_experts, quantize
from moe_gemm.backends import choice, few_tokens
from moe_gemm.formats import table
from moe_gemm.formats.base import PLAIN
from moe_gemm.ops.call import Call, plan
from moe_gemm.ops.experts import layer_call
from moe_gemm.runtime import cache, compiler, kernel, program, toolchain
from moe_gemm.runtime.device import described
from moe_gemm.weights import checked_weights
from support import assert_rows_close, dequantize, experts_float64, no_sync, poison_allocator, replayable

pytestmark = allow_dequantising

FP8_BLOCKS = {"fp8_row": None, "fp8_block": (128, 128)}
FORMATS = ("16-bit", *FP8_BLOCKS, "mxfp4", "nvfp4", "int4")
ALL_RECIPES = ("16-bit", "16-bit fp16", *FP8_BLOCKS, "fp8_block fp16", *RECIPES)
GATES = {name: FORMS[name] for name in ("geglu", "relu2", "pair", "interleaved")}
GATES["clamped, on the input"] = {"activation": CLAMPED, "interleaved": True, "bias": True, "weights_on_input": True}
every_format = pytest.mark.parametrize("recipe", FORMATS)


def problem(recipe, device, **form):
    """Keyword arguments for `moe_experts`, and the rows' dtype. Neighbouring FP8 scales differ."""
    if recipe in RECIPES:
        return layer_problem(recipe, device, **form)
    format, dtype = recipe.split()[0], torch.float16 if recipe.endswith("fp16") else torch.bfloat16
    layer, _ = layer_problem(None, device, dtype=dtype, **{"hidden": 512, "width": 256} | form)

    def stored(w):
        q = quantize(w, format)
        return Quantized(format, q.values, q.scale * (torch.rand_like(q.scale) + 0.5))

    if format in FP8_BLOCKS:
        layer |= {name: pytree.tree_map(stored, layer[name]) for name in ("w_in", "w_out")}
    return layer, dtype


def real(w):
    if isinstance(w, tuple):
        return tuple(map(real, w))
    is_fp8 = isinstance(w, Quantized) and w.format in FP8_BLOCKS
    return dequantize(w.values, w.scale, FP8_BLOCKS[w.format], torch.float64) if is_fp8 else exact(w)


def assert_matches(layer, x, ids, weights):
    """In two launches, FP8 is held to the same limit as the others, since nothing is quantised on the way."""
    poison_allocator(x.device)
    with no_sync(), fast_path(x.device):
        y = moe_experts(x, ids, weights, **layer)
    expected = experts_float64(x, ids, weights, **layer | {name: real(layer[name]) for name in ("w_in", "w_out")})
    quantises = (x.is_cpu or choice.forced == "portable") and getattr(layer["w_out"], "format", None) in FP8_BLOCKS
    assert_rows_close(y, expected, *((32, torch.bfloat16) if quantises else (LAYER_ROUNDINGS,)))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_every_recipe_at_every_token_count(device, recipe):
    layer, dtype = problem(recipe, device, bias=True)
    for tokens in range(1, 9):
        assert_matches(layer, *tokens_for(layer, dtype, tokens))


@pytest.mark.parametrize("form", GATES)
@every_format
def test_every_activation_and_gate_layout(device, recipe, form):
    layer, dtype = problem(recipe, device, **GATES[form])
    x, ids, weights = tokens_for(layer, dtype, 3)
    assert_matches(layer, x, ids.int(), weights.to(dtype))


@pytest.mark.parametrize(("hidden", "width"), [(32, 32), (96, 160), (416, 96), (2880, 32), (64, 2336)])
@pytest.mark.parametrize("recipe", [*FORMATS, "int4_32_zero_fp16_scales"])
def test_rows_that_end_within_a_step(device, recipe, hidden, width):
    layer, dtype = problem(recipe, device, experts=3, hidden=hidden, width=width, bias=True)
    assert_matches(layer, *tokens_for(layer, dtype, 2))


# With these shapes and numbers of SMs, the rules choose every block that they know.
BLOCK_SHAPES, BLOCK_SMS = [(6176, 32), (416, 96), (416, 736)], [1, 6, 10, 14, 40, 400]


def blocks_of(format, hidden, width, slots, sms):
    first = few_tokens.first_block(format, slots * width // 8, hidden, sms)
    return {("first", first), ("second", few_tokens.second_block(format, hidden // 16, slots * width, sms))}


@pytest.mark.parametrize("sms", BLOCK_SMS)
@every_format
def test_every_block(gpu, recipe, sms, monkeypatch):
    size_few_token_blocks(monkeypatch, sms)
    for hidden, width in BLOCK_SHAPES:
        layer, dtype = problem(recipe, gpu, experts=3, hidden=hidden, width=width, bias=True)
        assert_matches(layer, *tokens_for(layer, dtype, 2))


@pytest.mark.parametrize("sms", BLOCK_SMS)
@pytest.mark.parametrize("form", ["relu2", "interleaved"])
def test_every_block_reads_only_its_16_bit_views(gpu, form, sms, monkeypatch):
    """The rows end within a piece, and the last panels are half empty. Lanes load for each other, and prefetch."""
    size_few_token_blocks(monkeypatch, sms)
    for hidden, width in ((6184, 24), (408, 744)):
        layer, dtype = problem("16-bit fp16", gpu, experts=3, hidden=hidden, width=width, **GATES[form])
        layer |= {name: inside_junk(layer[name], 8, 16, more_rows=3) for name in ("w_in", "w_out")}
        inputs = tokens_for(layer, dtype, 2)
        assert entries(calls.call_of(moe_experts, *inputs, **layer)) == ["few_tokens"] * 2
        assert_matches(layer, *inputs)


@every_format
def test_those_shapes_reach_every_block(recipe):
    format = table.FORMATS.get(recipe, PLAIN)
    tested = [blocks_of(format, *shape, 6, sms) for shape in BLOCK_SHAPES for sms in BLOCK_SMS]
    sizes = itertools.product((512, 2048, 2880, 4096, 5120, 7168), (128, 256, 768, 14336), (1, 8, 64))
    assert set().union(*(blocks_of(format, *size, 132) for size in sizes)) <= set().union(*tested)


@pytest.mark.parametrize(
    ("experts", "tokens", "ids", "entry"),
    [
        (8, 1, 8, "few_tokens"),
        (8, 8, 8, "hopper_gemm"),
        (256, 4, 256, "few_tokens"),
        (8, 4, 256, "few_tokens"),
        (8, 8, 256, "hopper_gemm"),
    ],
)
def test_large_experts_are_tiled_if_many_slots_share_or_skip_them(experts, tokens, ids, entry):
    layer = make_layer("meta", experts, 4096, 4096) | {"expert_map": torch.empty(ids, device="meta").int()}
    assert entry in entries(calls.call_of(moe_experts, *make_tokens(layer, tokens, 2), **layer))


@pytest.mark.parametrize("form", ["swiglu", "relu2"])
def test_columns_that_fill_no_panel(device, form):
    layer, dtype = problem("16-bit", device, hidden=72, width=24, **FORMS[form])
    assert_matches(layer, *tokens_for(layer, dtype, 5))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(1, 1, 1), (8, 1, 1), (1, 64, 1), (1, 64, 200), (8, 8, 2), (8, 8, 200), (6, 10, 20), (3, 21, 4), (2, 32, 40)],
)
def test_shared_and_repeated_experts(device, tokens, top_k, experts):
    layer, dtype = problem("16-bit", device, experts=experts, hidden=64, width=32, bias=True)
    assert_matches(layer, *tokens_for(layer, dtype, tokens, top_k))


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4", "int4_32_zero_fp16_scales"])
def test_views_with_nan_around_them(device, recipe):
    layer, dtype = problem(recipe, device, hidden=160, width=96)
    for name in ("w_in", "w_out"):
        w = with_fields(layer[name], lambda t: inside_junk(t, 2, 4, more_rows=1), ("scale", "zero"))
        layer[name] = with_fields(w, lambda t: inside_junk(t, 16, 32, more_rows=3), ("values",))
    x, ids, weights = tokens_for(layer, dtype, 4)
    assert_matches(layer, inside_junk(x[None], 8, 16)[0], ids.T.contiguous().T, weights.T.contiguous().T)


@pytest.mark.parametrize("name", ["w_in", "w_out"])
@pytest.mark.parametrize("recipe", [*FORMATS, "fp8_block fp16"])
def test_nan_reaches_only_the_tokens_that_meet_it(device, recipe, name):
    layer, dtype = problem(recipe, device, bias=True)
    x, _, weights = tokens_for(layer, dtype, 5, 2)
    ids = torch.tensor([[0, 1], [1, 2], [2, -1], [1, 1], [-1, 6]], device=device)
    clean, w = moe_experts(x, ids, weights, **layer), layer[name]
    # A 4-bit code cannot be NaN, so its scale is. All ones are NaN in each of these types.
    field = w if isinstance(w, torch.Tensor) else w.values if w.format in FP8_BLOCKS else w.scale
    field[0, 5, 1:2].view(torch.uint8).fill_(255)
    layer["w_out_bias"][0, 9], x[2, 7], x[4], weights[4] = torch.nan, torch.nan, torch.nan, torch.nan
    y = moe_experts(x, ids, weights, **layer)
    assert y[0, 5].isnan()
    assert y.isnan().any(1).tolist() == [True, False, True, False, False]
    assert torch.equal(y[1::2], clean[1::2])
    assert not y[4].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_fp8_value_is_widened_exactly(gpu, dtype):
    codes = torch.arange(256, device=gpu).where(torch.arange(256, device=gpu) % 128 != 127, 0).to(torch.uint8)
    values = codes[(torch.arange(256)[:, None] + torch.arange(16)) % 256].view(torch.float8_e4m3fn)[None]
    # With one-hot tokens and an identity for the first GEMM, each result is one of the second GEMM's weights.
    identity, one = torch.eye(16, 256, device=gpu).to(values.dtype)[None], torch.ones((), device=gpu)
    w_in, w_out = (Quantized("fp8_row", w, one) for w in (identity, values))
    ids = torch.zeros(8, 1, dtype=torch.int32, device=gpu)
    for x in torch.eye(16, 256, device=gpu, dtype=dtype).split(8):
        y = moe_experts(x, ids, ids + 1.0, w_in, w_out, activation="relu2")
        assert torch.equal(y, values[0].to(dtype).T[x.argmax(1)])


@every_format
def test_layers_in_a_row_replay_with_the_same_bits(device, recipe):
    """Each launch may start while the one before it runs, and the layers reuse each other's scratch memory."""
    layer, dtype = problem(recipe, device)
    x, ids, weights = tokens_for(layer, dtype, 4)

    def chain(pause=lambda: None):
        y = x
        for shift in range(3):
            inner = moe_experts(y, (ids + shift) % 7, weights, **layer)
            pause()
            y = moe_experts(inner, ids, weights, **layer)
            pause()
            y = y + x
        return y

    replay = replayable(chain, device)
    for _ in range(20 if device.type == "cuda" else 1):
        x.normal_(std=0.5), ids.random_(-1, 6)
        expected = chain(torch.cuda.synchronize if device.type == "cuda" else lambda: None)
        assert expected.isfinite().all()
        assert torch.equal(replay(), expected)


def entries(call, gpu=calls.H100):
    """The kernel of each step, and None for a step of torch's."""
    return [step.kernel.entry if hasattr(step, "kernel") else None for step in plan(call, gpu).steps]


@every_format
def test_there_are_two_launches_and_nothing_else(recipe):
    layer, dtype = problem(recipe, "cpu", pair=True, bias=True)
    layer |= {"w_in_bias": layer["w_in_bias"].chunk(2, 1), "expert_map": torch.arange(6)}
    for tokens in (1, few_tokens.MOST_TOKENS):
        assert entries(calls.call_of(moe_experts, *tokens_for(layer, dtype, tokens), **layer)) == ["few_tokens"] * 2


@pytest.mark.parametrize(
    ("tokens", "top_k", "form"),
    [(9, 1, {}), (5, 13, {}), (1, 2, {"num_sms": 64}), (1, 2, {"batch_invariant": True}), (1, 2, {"transpose": True})],
)
def test_what_two_launches_cannot_serve_is_tiled(tokens, top_k, form):
    layer = layer_in("16-bit", "cpu", **form)
    inputs = tokens_in(layer, tokens, top_k)
    assert "hopper_gemm" in entries(calls.call_of(moe_experts, *inputs, **layer))
    assert_is_right(moe_experts(*inputs, **layer), inputs, {k: v for k, v in layer.items() if k not in form})


@pytest.mark.parametrize("form", [{}, GATES["relu2"], GATES["pair"], GATES["interleaved"] | {"weights_on_input": True}])
def test_recording_gradients_keeps_the_bits(device, form):
    layer, dtype = problem("16-bit", device, **form)
    x, ids, weights = tokens_for(layer, dtype, 7)
    plain = moe_experts(x, ids, weights, **layer)
    y, dy, wide = moe_experts(x.requires_grad_(), ids, weights, **layer), torch.randn_like(x), x.double()
    assert torch.equal(y, plain)
    (expected,) = torch.autograd.grad(experts_float64(wide, ids, weights, **layer), wide, dy.double())
    assert_rows_close(torch.autograd.grad(y, x, dy)[0].view(1, -1), expected.view(1, -1), 8)


@pytest.mark.parametrize("exponent", [-1, 1])
@pytest.mark.parametrize(
    ("recipe", "reach"), [("mxfp4", 100), ("nvfp4", 90), ("int4", 100), ("mxfp4_fp16", 9), ("fp8_block", 90)]
)
def test_tokens_make_up_for_scales_far_from_one(gpu, recipe, reach, exponent):
    layer, dtype = problem(recipe, gpu, bias=True)
    (x, ids, weights), shift = tokens_for(layer, dtype, 2), exponent * reach
    layer["w_in"] = with_fields(
        layer["w_in"],
        lambda t: (t.int() + shift).to(t.dtype) if t.dtype == torch.uint8 else t * 2.0**shift,
        ("global_scale" if recipe == "nvfp4" else "scale",),
    )
    assert_matches(layer, x * 2.0**-shift, ids, weights)


@every_format
def test_a_gpu_with_no_tiled_layer_runs_the_kernel_as_built_for_sm80(gpu, recipe, monkeypatch):
    """The driver translates the PTX, which has no dependent launch and nothing else that SM80 lacks."""
    major, minor = toolchain.find().release
    if driver.cuDriverGetVersion()[1] < 1000 * major + 10 * minor:
        pytest.skip("the driver is too old for this NVRTC's PTX")

    def ptx_for_sm80(variants, _):
        assert {source for source, _, _ in variants} == {"few_tokens.cu"}
        return [compiler.compile_file(source, macros, "compute_80").cubin for source, macros, _ in variants]

    monkeypatch.setattr(choice, "_usable", lambda _: ("mma", "portable"))
    monkeypatch.setattr(cache, "cubins", ptx_for_sm80)
    monkeypatch.setattr(few_tokens, "kernel", functools.cache(few_tokens.kernel.__wrapped__))
    monkeypatch.setattr(program, "launch_config", lambda *grid: kernel.launch_config(*grid[:-1], False))
    with_no_plans(monkeypatch)
    layer, dtype = problem(recipe, gpu, bias=True)
    for tokens in (1, 3, 8):
        assert_matches(layer, *tokens_for(layer, dtype, tokens))
    assert few_tokens.kernel.cache_info().currsize >= 2


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (12, 0)])
@every_format
def test_other_gpus_take_two_launches_too(recipe, capability):
    (layer, dtype), gpu = problem(recipe, "cpu"), described(capability, 108)
    inputs = dict(zip(("x", "topk_ids", "topk_weights"), tokens_for(layer, dtype, 2), strict=True))
    settings = dict.fromkeys(("num_sms", "expected_rows", "fast_accum", "batch_invariant", "weights_on_input"))
    call = layer_call(
        checked_weights(layer["w_in"], layer["w_out"], {}), inputs, settings | {"dtype": dtype}, gpu, None
    )
    assert isinstance(call, Call)
    assert entries(call, gpu) == ["few_tokens"] * 2
