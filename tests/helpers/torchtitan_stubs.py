"""What torchtitan 0.4.0 lacks on a CPU, or under torch 2.14. docs/torchtitan.md lists each stub."""

import torch
from torch import distributed
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy


def add_pipelining_names():
    """torchtitan's models and LoRA import two names that torch 2.14 lacks. Only its Dist-MoE back end uses them."""
    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        if not hasattr(pipelining, name):
            setattr(pipelining, name, None)


def _uneven_all_to_all(outputs, inputs, group):
    """gloo's `all_to_all` takes only tensors of one size, but its `all_to_all_single` takes any split."""
    sent = torch.cat([tensor.flatten() for tensor in inputs])
    sizes = [tensor.numel() for tensor in outputs]
    received = sent.new_empty(sum(sizes))
    distributed.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in inputs], group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part.view_as(output))


def _policy_without_dtype_override(*, param_dtype_override_fn, **options):
    """torchtitan always passes this option, which torch 2.14 lacks."""
    assert param_dtype_override_fn is None
    return MixedPrecisionPolicy(**options)


def run_ranks_on_gloo(device_type="cpu"):
    """Changes torch and torchtitan for the rest of the process."""
    from torchtitan.distributed import parallelism_context

    parallelism_context.device_type = device_type  # With no accelerator, torchtitan assumes CUDA.
    distributed.all_to_all = _uneven_all_to_all


def drop_fsdp_dtype_override():
    """Only whole models need this. torchtitan's FSDP cannot be imported under torch 2.11."""
    from torchtitan.distributed import fsdp

    fsdp.MixedPrecisionPolicy = _policy_without_dtype_override
