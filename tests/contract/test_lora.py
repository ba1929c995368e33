"""`w_in_lora=` and `w_out_lora=` against float64 with the sum W + BA formed."""

import pytest
import torch
from any_format import assert_same_bits, layer_in, tokens_in
from four_bit_problems import choose_by_width
from layer_gradients import assert_gradients_close, gradcheck_fused, gradients, layer_float64
from layers import FORMS, make_layer, make_tokens
from tile_choice import force_mma_tile
from torch.utils import _pytree as pytree
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from moe_gemm import Groups, LoRA, MoEExperts, grouped_experts, moe_experts, quantize_fp8
from moe_gemm.backends.mma.tile_choice import Tiles
from support import assert_rows_close, randn, replayable

TRAINED = ("x", "topk_weights", "w_in_lora", "w_out_lora")


def lora_for(w, rank, dtype=torch.float32):
    """In PEFT's strides, where the expert is B's fastest axis."""
    (count, rows, depth), device = w.shape, getattr(w, "device", None) or w.values.device
    a = randn(count, rank, depth, device=device, dtype=dtype, scale=depth**-0.5)
    return LoRA(a, randn(rows, rank, count, device=device, dtype=dtype, scale=rank**-0.5).permute(2, 0, 1), 0.75)


def with_loras(layer, rank=5, names=("w_in", "w_out"), dtype=torch.float32):
    def make(w):
        return tuple(map(make, w)) if isinstance(w, tuple) else lora_for(w, rank, dtype)

    return layer | {f"{name}_lora": make(layer[name]) for name in names}


def merged_float64(**arguments):
    def merge(w, lora):
        if isinstance(w, tuple):
            return tuple(map(merge, w, lora or (None, None)))
        w = w.double() if isinstance(w, torch.Tensor) else w.dequantize(torch.float64)
        return w if lora is None else w + lora.scale * lora.b.double() @ lora.a.double()

    weights = {name: merge(arguments[name], arguments.pop(f"{name}_lora", None)) for name in ("w_in", "w_out")}
    return layer_float64(**arguments | weights)


def assert_right(function, layer, tokens, roundings=8):
    weights = {name: layer[name] for name in ("w_in", "w_out")}
    others = dict(zip(("x", "topk_ids", "topk_weights"), tokens, strict=True))
    others |= {name: value for name, value in layer.items() if name not in weights}
    y = function(**weights, **others)
    assert_rows_close(y, merged_float64(**weights, **others), roundings)
    dy = torch.randn_like(y)
    actual = gradients(lambda **given: function(**weights, **given), others, dy, only=TRAINED)
    expected = gradients(lambda **given: merged_float64(**weights, **given), others, dy, torch.float64, TRAINED)
    # A row of B's gradient is only r long, so each expert's factor is judged as a whole.
    actual, expected = ({k: t.flatten(1) for k, t in each.items()} for each in (actual, expected))
    assert_gradients_close(actual, expected, y.dtype, roundings)


@pytest.mark.parametrize("form", [name for name in FORMS if name not in ("clamped", "gpt-oss")])
def test_every_form(device, form):
    layer = with_loras(make_layer(device, **FORMS[form]))
    assert_right(moe_experts, layer, make_tokens(layer, 40))


@pytest.mark.parametrize("form", ["clamped", "gpt-oss"])
def test_clamped_forms_in_float64(form):
    """In 16 bits, a rounding across a clamp's edge would change a gradient."""
    layer = with_loras(make_layer("cpu", dtype=torch.float64, **FORMS[form]), dtype=torch.float64)
    assert_right(moe_experts, layer, make_tokens(layer, 40))


@pytest.mark.parametrize("grouped", [False, True], ids=["routed", "grouped"])
@pytest.mark.parametrize("form", ["relu2", "pair", "gpt-oss", "llama4"])
def test_gradcheck_of_the_fused_form(form, grouped):
    layer = with_loras(make_layer("cpu", 3, 4, 3, **FORMS[form] | {"dtype": torch.float64}), 2, dtype=torch.float64)
    gradcheck_fused(layer, grouped)


@pytest.mark.parametrize("form", ["swiglu", "llama4"])
def test_any_gradient_alone_is_the_same_as_among_all(device, form):
    layer = with_loras(make_layer(device, **FORMS[form]))
    x, ids, weights = make_tokens(layer, 40)
    factors = pytree.tree_leaves((layer["w_in_lora"], layer["w_out_lora"]))
    leaves = [t.requires_grad_() for t in (x, weights, *factors)]
    y = moe_experts(x, ids, weights, **layer)
    dy = torch.randn_like(y)
    for leaf, expected in zip(leaves, torch.autograd.grad(y, leaves, dy, retain_graph=True), strict=True):
        torch.autograd.grad(y, x, dy, retain_graph=True)  # It keeps results for a pass that wants only weights.
        for _ in range(2):
            assert torch.equal(torch.autograd.grad(y, leaf, dy, retain_graph=True)[0], expected)


def test_the_fused_form_saves_and_counts_only_the_rank_more():
    def cost(layer):
        with FlopCounterMode(display=False) as counter:
            y = moe_experts(x, ids, weights, **layer)
        by_slot = [t for t in y.grad_fn.saved_tensors if t.shape[0] == ids.numel()]
        given = {t.data_ptr() for t in pytree.tree_leaves(layer)}
        assert {t.data_ptr() for t in y.grad_fn.saved_tensors if t.ndim == 3} == given, "a factor's copy was saved"
        return sum(t.shape[1] for t in by_slot), counter.get_total_flops() // (2 * ids.numel())

    plain = make_layer("cpu")
    x, ids, weights = make_tokens(plain, 40)
    x.requires_grad_()
    (saved, flops), (more_saved, more_flops) = cost(plain), cost(with_loras(plain, 16))
    assert (saved, more_saved) == (2 * 136, 2 * 136 + 2 * 16)
    assert more_flops - flops == 16 * (200 + 2 * 136 + 136 + 200)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["16-bit", "fp8_block", "int4"])
@pytest.mark.parametrize("tile", Tiles._fields)
def test_on_every_tile_of_the_mma_back_end(mma, monkeypatch, tile, format):
    force_mma_tile(monkeypatch, tile)
    layer = with_loras(layer_in(format, mma), 72 if tile == "wide" else 24)
    assert_right(moe_experts, layer, tokens_in(layer, 300))


@pytest.mark.slow
@pytest.mark.usefixtures("_large_tiles")
@pytest.mark.parametrize(("form", "tokens"), [("swiglu", 4), ("swiglu", 700), ("llama4", 700), ("interleaved", 700)])
def test_on_the_smallest_and_the_widest_tiles_of_the_hopper_back_end(hopper, form, tokens):
    layer = with_loras(make_layer(hopper, **FORMS[form]), 24)
    assert_right(moe_experts, layer, make_tokens(layer, tokens))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [4, 30, 60, 700])
def test_on_the_4_bit_tiles_of_the_hopper_back_end(hopper, monkeypatch, tokens):
    choose_by_width(monkeypatch)
    layer = with_loras(layer_in("mxfp4", hopper), 24)
    assert_right(moe_experts, layer, tokens_in(layer, tokens))


def test_all_tokens_on_one_expert(device):
    layer = with_loras(make_layer(device), 16)
    x, ids, weights = make_tokens(layer, 1700, top_k=1)
    assert_right(moe_experts, layer, (x, torch.full_like(ids, 4), weights))


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "transposed": lambda t: t.mT.contiguous().mT,
    "experts adjacent": lambda t: t.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "shared by the experts": lambda t: t[:1].expand_as(t),
    "with gaps and an offset": lambda t: t.new_full((*t.shape, 3), torch.nan)[..., 1].copy_(t),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_factors_with_any_strides(device, layout, dtype):
    layer = with_loras(make_layer(device), 8, dtype=dtype)
    names, (x, ids, weights) = ("w_in_lora", "w_out_lora"), make_tokens(layer, 40)
    dy = torch.randn_like(x)

    def results(factors):
        leaves = [t.detach().requires_grad_() for t in factors]
        y = moe_experts(x, ids, weights, **layer | {n: LoRA(*leaves[2 * i : 2 * i + 2]) for i, n in enumerate(names)})
        return y, *torch.autograd.grad(y, leaves, dy)

    factors = [LAYOUTS[layout](t) for name in names for t in (layer[name].a, layer[name].b)]
    for actual, expected in zip(results(factors), results([t.contiguous() for t in factors]), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.filterwarnings("error:moe_gemm is taking a slower path")
@pytest.mark.parametrize(
    ("rank", "names", "dtype"),
    [(1, ["w_in"], torch.float32), (16, ["w_out"], torch.bfloat16), (128, ["w_in", "w_out"], torch.float16)],
)
def test_any_rank_and_either_projection(device, rank, names, dtype):
    layer = with_loras(make_layer(device), rank, names, dtype)
    assert_right(moe_experts, layer, make_tokens(layer, 40))


@pytest.mark.parametrize("format", ["fp8_row", "fp8_block", "mxfp4", "nvfp4", "int4"])
def test_over_quantised_weights(device, format):
    layer = with_loras(layer_in(format, device))
    assert_right(moe_experts, layer, tokens_in(layer, 40), 40 if format.startswith("fp8") else 8)


@pytest.mark.parametrize("how", ["compiled", "checkpointed"])
def test_under_torchs_transformations(device, how):
    def checkpointed(**arguments):
        return checkpoint.checkpoint(moe_experts, use_reentrant=False, **arguments)

    torch.compiler.reset()
    function = torch.compile(moe_experts, fullgraph=True, backend="aot_eager") if how == "compiled" else checkpointed
    layer = with_loras(layer_in("mxfp4", device))
    assert_right(function, layer, tokens_in(layer, 40))


def test_nothing_of_a_weights_size_is_made(device):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            for t in [] if function.is_view else pytree.tree_leaves(result):
                self.largest = max(self.largest, t.numel() if isinstance(t, torch.Tensor) else 0)
            return result

    layer = with_loras(make_layer(device))
    factors = [t.requires_grad_() for name in ("w_in_lora", "w_out_lora") for t in (layer[name].a, layer[name].b)]
    x, ids, weights = make_tokens(layer, 8)
    with Sizes() as sizes, torch.autograd.set_multithreading_enabled(False):
        torch.autograd.grad(moe_experts(x.requires_grad_(), ids, weights, **layer).sum(), [x, *factors])
    assert 0 < sizes.largest < layer["w_out"].numel() / 8


def test_a_replay_reads_the_present_factors(device):
    layer = with_loras(make_layer(device))
    tokens = make_tokens(layer, 4)
    replay = replayable(lambda: moe_experts(*tokens, **layer), device)
    layer["w_in_lora"].b.mul_(-2)
    assert_rows_close(replay(), merged_float64(x=tokens[0], topk_ids=tokens[1], topk_weights=tokens[2], **layer), 8)


def test_batch_invariance(device):
    layer = with_loras(make_layer(device)) | {"batch_invariant": True}
    tokens = make_tokens(layer, 70)
    assert_same_bits(moe_experts(*(t[:1] for t in tokens), **layer), moe_experts(*tokens, **layer)[:1])


def test_grouped_rows_and_the_module(device):
    layer = make_layer(device)
    loras = {name: value for name, value in with_loras(layer).items() if name not in layer}
    x, ids = randn(6, 200, device=device), torch.tensor([[0], [0], [2], [5], [-1], [-1]], device=device)
    routing = {"topk_ids": ids, "topk_weights": torch.ones(6, 1, device=device)}
    expected = merged_float64(x=x, **routing, **layer, **loras)
    groups = Groups.from_offsets(torch.tensor([2, 2, 3, 3, 3, 4], device=device))
    assert_rows_close(grouped_experts(x, m_sizes=groups, **layer, **loras), expected, 8)
    assert_rows_close(MoEExperts.from_weights(**layer)(x, **routing, **loras), expected, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda lora: (lora.a, lora.b), TypeError, r"w_in_lora\.gate is a Tensor; it must be a moe_gemm\.LoRA"),
        (lambda lora: LoRA(lora.b, lora.a), ValueError, r"w_in_lora\.a has shape .* \[E, r, in\]"),
        (lambda lora: LoRA(lora.a[:, :4], lora.b), ValueError, r"w_in_lora\.b has shape .* \[6, 272, 4\]"),
        (lambda lora: LoRA(lora.a[:, :0], lora.b[..., :0]), ValueError, "rank 0"),
        (lambda lora: LoRA(lora.a.int(), lora.b), TypeError, r"w_in_lora\.a is torch\.int32"),
        (lambda lora: LoRA(lora.a, lora.b, float("nan")), ValueError, "must be finite"),
        (lambda lora: LoRA(lora.a, lora.b, torch.ones(())), TypeError, "must be a Python number"),
    ],
)
def test_mistakes_are_named(change, error, message):
    layer = with_loras(make_layer("cpu"))
    with pytest.raises(error, match=message):
        moe_experts(*make_tokens(layer, 2), **layer | {"w_in_lora": change(layer["w_in_lora"])})


def test_fp8_rows_are_refused():
    layer = with_loras(layer_in("fp8_row", "cpu"))
    x, ids, weights = tokens_in(layer, 2)
    values, scale = quantize_fp8(x)
    with pytest.raises(ValueError, match="w_in_lora needs 16-bit rows"):
        moe_experts(values, ids, weights, **layer, x_scale=scale)
