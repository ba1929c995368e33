import pytest
import torch
from calls import call_of, launches

from moe_gemm import Groups, grouped_gemm_wgrad
from moe_gemm.runtime.device import get_device
from support import assert_rows_close, packed, poison_allocator, randn, transposed, wgrad_float64


def problem(device, sizes, n=328, k=200, dtype=torch.bfloat16, spare=0):
    dy, x = (randn(sum(sizes) + spare, columns, device=device, dtype=dtype) for columns in (n, k))
    return dy, x, torch.tensor(sizes, device=device)


@pytest.mark.parametrize("sizes", [[162, 0, 2577, 446, 0, 83], [1, 7, 13], [128, 0, 128], list(range(70))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_matches_float64_from_dirty_memory(device, sizes, dtype):
    dy, x, m_sizes = problem(device, sizes, dtype=dtype)
    poison_allocator(device)
    assert_rows_close(grouped_gemm_wgrad(dy, x, m_sizes), wgrad_float64(dy, x, packed(sizes)))


@pytest.mark.filterwarnings("ignore:moe_gemm is taking a slower path")
@pytest.mark.parametrize(("n", "k"), [(8, 8), (8, 520), (776, 8), (51, 129)])
@pytest.mark.parametrize("num_sms", [None, 1, 5])
def test_shapes(device, n, k, num_sms):
    sizes = [70, 0, 300]
    dy, x, m_sizes = problem(device, sizes, n, k)
    assert_rows_close(grouped_gemm_wgrad(dy, x, m_sizes, num_sms=num_sms), wgrad_float64(dy, x, packed(sizes)))


@pytest.mark.parametrize("orient", [torch.clone, transposed])
def test_float32_out_and_accumulate(device, orient):
    sizes = [90, 0, 3, 257]
    dy, x, m_sizes = problem(device, sizes)
    expected = wgrad_float64(dy, x, packed(sizes))
    out = orient(torch.full_like(expected, torch.nan, dtype=torch.float32))
    assert grouped_gemm_wgrad(dy, x, m_sizes, out=out) is out
    assert_rows_close(out, expected)
    start = out.normal_().clone()
    for _ in range(2):
        grouped_gemm_wgrad(dy, x, m_sizes, out=out, accumulate=True)
    assert_rows_close(out, start + 2 * expected)
    assert torch.equal(out[1], start[1])


def test_rows_outside_a_group_never_reach_its_sum(device):
    spans = [(2, 3), (5, 5), (70, 65), (0, 0)]
    dy, x, _ = problem(device, [200])
    starts, sizes = torch.tensor(spans, device=device).T
    clean = grouped_gemm_wgrad(dy, x, Groups.from_spans(starts, sizes))
    assert_rows_close(clean, wgrad_float64(dy, x, spans))
    for rows in (slice(0, 5), slice(10, 70), slice(135, None)):
        dy[rows] = x[rows] = torch.nan
    dirty = grouped_gemm_wgrad(dy, x, Groups.from_spans(starts, sizes))
    assert dirty[0].isnan().all()
    assert torch.equal(dirty[1:], clean[1:])


@pytest.mark.parametrize("spare", [0, 16])
def test_all_groups_empty(device, spare):
    dy, x, m_sizes = problem(device, [0, 0, 0, 0], spare=spare)
    out = dy.new_full((4, 328, 200), torch.nan)
    assert not grouped_gemm_wgrad(dy, x, m_sizes, out=out).any()
    ones = torch.ones_like(out, dtype=torch.float32)
    assert (grouped_gemm_wgrad(dy, x, m_sizes, out=ones, accumulate=True) == 1).all()


def test_padded_rows(device):
    dy, x, m_sizes = problem(device, [30, 0, 9], spare=57)
    dw = grouped_gemm_wgrad(dy.view(3, 32, -1), x.view(3, 32, -1), Groups.from_padded(m_sizes, 32))
    assert_rows_close(dw, wgrad_float64(dy, x, [(0, 30), (32, 0), (64, 9)]))


# A group is cut from 1536 rows on. These start within a segment's rows, and leave gaps.
LONG_SPANS = [(5, 1535), (1540, 1536), (3076, 0), (3100, 7), (3583, 5201), (8784, 1600)]


@pytest.mark.parametrize(("n", "k"), [(328, 200), (8, 520)])
def test_long_groups_are_cut_in_a_fixed_order(fusing, n, k):
    dy, x, _ = problem(fusing, [10500], n, k)
    dy[:5] = x[3107:3583] = dy[10384:] = torch.nan
    groups = Groups.from_spans(*torch.tensor(LONG_SPANS, device=fusing).T)
    assert launches(call_of(grouped_gemm_wgrad, dy, x, groups), get_device(0))[-1].kernel.entry == "add_segments"
    expected = wgrad_float64(dy, x, LONG_SPANS)
    poison_allocator(fusing)
    assert_rows_close(first := grouped_gemm_wgrad(dy, x, groups), expected)
    for num_sms in (None, None, 2, 7):
        assert torch.equal(grouped_gemm_wgrad(dy, x, groups, num_sms=num_sms), first)
    out = randn(len(LONG_SPANS), n, k + 8, device=fusing, dtype=torch.float32)
    start = out.clone()
    grouped_gemm_wgrad(dy, x, groups, out=out[..., :k], accumulate=True)
    assert_rows_close(out[..., :k], start[..., :k] + expected)
    assert torch.equal(out[..., k:], start[..., k:])


@pytest.mark.parametrize(("rows", "n", "is_cut"), [(1535, 256, False), (10240, 256, True), (10**6, 2**15, False)])
def test_only_a_group_that_would_leave_sms_idle_is_cut(rows, n, is_cut):
    dy, x, m_sizes = problem("meta", [rows], n, 256)
    entries = [step.kernel.entry for step in launches(call_of(grouped_gemm_wgrad, dy, x, m_sizes))]
    assert entries == ["setup_groups", "hopper_gemm", *["add_segments"] * is_cut]


def test_repeats_give_the_same_bits(gpu):
    dy, x, m_sizes = problem(gpu, [128, 256] * 4, 768, 2048)
    first = grouped_gemm_wgrad(dy, x, m_sizes)
    assert not torch.stack([(grouped_gemm_wgrad(dy, x, m_sizes) != first).any() for _ in range(300)]).any()
