"""What the mma back end plans for GPUs that are only described."""

import pytest
import torch
from any_format import EVERY_FORMAT, layer_in, tokens_in
from calls import H100, call_of, launches
from mma_jobs import JOBS, SHARED_KIB, gpu_of, kernel_for

from moe_gemm import MoEExperts, moe_experts, use_backend
from moe_gemm.backends import choice, portable
from moe_gemm.backends.mma import tile_choice, variant
from moe_gemm.formats.base import PLAIN
from moe_gemm.ops.call import Call, Planner, plan
from moe_gemm.runtime.builder import Builder, Launch
from moe_gemm.workloads import Workload


def forced_call(name, *args, **kwargs):
    call = call_of(moe_experts, *args, **kwargs)
    return Call(call.op, call.tensors, call.options | {"forced": name})


@pytest.mark.parametrize("arch", SHARED_KIB)
def test_every_variant_fits_the_gpu(arch):
    for job in JOBS.values():
        for name, tile in tile_choice.tiles_for(job.format)._asdict().items():
            (fitted, stages), kernel = variant.fit(job, tile, gpu_of(arch)), kernel_for(job, name, arch)
            assert stages >= 2
            assert kernel.shared_bytes <= 99 * 1024
            assert fitted.blocks * (kernel.shared_bytes + 1024) <= SHARED_KIB[arch] * 1024
            assert fitted.blocks * kernel.threads <= 1536


def test_two_portable_blocks_fit_an_a100():
    kernel = portable.kernel(torch.bfloat16, torch.bfloat16, a_row_major=True, b_row_major=False, aligned=True)
    assert 2 * (kernel.shared_bytes + 1024) <= SHARED_KIB["sm_80"] * 1024


def test_tiles_widen_with_the_rows_and_fill_the_sms():
    chosen = [tile_choice.for_rows(PLAIN, 128 * rows, 128, 2048, 108) for rows in (1, 16, 40, 500)]
    tiles = tile_choice.tiles_for(PLAIN)
    assert chosen == [tiles.thin, tiles.narrow, tiles.medium, tiles.square]
    assert [tile_choice.for_rows(PLAIN, 1024, 2, 2048, sms) for sms in (108, 170)] == [tiles.square, tiles.medium]


@pytest.mark.parametrize(
    ("arch", "row_tiles", "name"), [("sm_100", 500, "square"), ("sm_89", 500, "wide"), ("sm_89", 5, "square")]
)
def test_an_sm_with_no_room_for_two_square_tiles_takes_a_wide_one(arch, row_tiles, name):
    for job in JOBS.values():
        chosen = tile_choice.square_or_wide(job, row_tiles, 2048, gpu_of(arch), 100)
        assert chosen == getattr(tile_choice.tiles_for(job.format), name), job


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_a_layer_is_four_launches_and_no_torch_op(format):
    layer = layer_in(format, "cpu")
    steps = plan(forced_call("mma", *tokens_in(layer, 100), **layer), gpu_of("sm_89")).steps
    assert all(isinstance(step, Launch) for step in steps)
    assert [step.kernel.entry for step in steps] == ["sort_slots", "mma_gemm", "mma_gemm", "combine"]


@pytest.mark.parametrize(("sms", "num_sms"), [(1, None), (48, None), (170, None), (170, 20)])
def test_a_training_steps_grids_follow_the_sms(monkeypatch, sms, num_sms):
    grids = []
    monkeypatch.setattr(Builder, "launch", lambda _, kernel, blocks, params: grids.append((kernel.entry, blocks)))
    experts = MoEExperts(8, 1024, 1024, device="meta", dtype=torch.bfloat16)
    with use_backend("mma"):
        workload = Workload(experts.arguments() | {"num_sms": num_sms}, torch.bfloat16, 2)
        workload.plan(Planner(gpu_of("sm_120", sms), training=True), 8192)
    assert [blocks for entry, blocks in grids if entry == "mma_gemm"] == [num_sms or sms] * 6


def test_it_is_the_choice_on_every_gpu_but_hopper():
    assert choice.candidates(H100) == ("hopper", "mma", "portable")
    assert {choice.candidates(gpu_of(arch)) for arch in SHARED_KIB if arch != "sm_90a"} == {("mma", "portable")}
    with use_backend("mma"):
        assert choice.candidates(H100) == choice.candidates(gpu_of("sm_80")) == ("mma", "portable")


@pytest.mark.parametrize(("then", "now", "entry"), [("mma", None, "mma_gemm"), (None, "mma", "hopper_gemm")])
def test_a_call_keeps_the_back_end_that_it_was_made_for(then, now, entry):
    """A backward pass reads the forward pass's plan, whose tiles another back end would misread."""
    layer = layer_in("16-bit", "cpu")
    call = forced_call(then, *tokens_in(layer, 100), **layer)
    with use_backend(now):
        assert launches(call)[1].kernel.entry == entry
