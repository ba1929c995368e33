"""Two gloo ranks that share one device, which NCCL forbids. Each is `two_ranks.py MODULE DEVICE FOLDER RANK`.

MODULE's `bf16_cases(device, folder)` names what to run. A case must finish its collectives before it compares anything,
so that the ranks are still in step after one of them has found a difference.
"""

import datetime
import faulthandler
import importlib
import re
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import torch
from checkout import script_environment
from torch import distributed

import moe_gemm

TIMEOUT = 120
ON_LOOPBACK = script_environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
ON_LOOPBACK["MASTER_ADDR"] = "127.0.0.1"  # The writer processes of `async_save` would otherwise use the host's name.


def run_all(commands, folder, **variables):
    """Runs Python commands side by side, and returns what each printed."""
    logs = [folder / f"{i}.log" for i in range(len(commands))]
    processes = []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen([sys.executable, *command], env=ON_LOOPBACK | variables, stdout=file, stderr=file)
                )
        for process in processes:
            process.wait(TIMEOUT)
    finally:
        for process in processes:
            process.terminate()  # which lets torchrun stop its own ranks
        print(*(log.read_text() for log in logs), sep="\n")  # pytest shows it after a failure
    assert [process.returncode for process in processes] == [0] * len(commands)
    return [log.read_text() for log in logs]


def assert_bf16_cases_pass(module, device, folder, **variables):
    """The ranks are not forked, since importing a framework can start CUDA."""
    if device.type == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    commands = [[__file__, module, device.type, folder, str(rank)] for rank in range(2)]
    for output in run_all(commands, folder, **variables):
        assert re.search(r"^rank \d passed ", output, re.MULTILINE)


def passes(case):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(record=True) as caught:  # Raising one would leave the other rank waiting.
            warnings.simplefilter("always")
            case()
        moe_gemm.check_errors()
        slow = [str(warning.message) for warning in caught if "slower path" in str(warning.message)]
        assert not slow, slow
    except Exception:
        traceback.print_exc()
        return False
    return True


def main(module, kind, folder, rank):
    faulthandler.enable()
    device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    cases_of, timeout = importlib.import_module(module).bf16_cases, datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", Path(folder, "rendezvous").as_uri(), timeout, world_size=2, rank=int(rank))
    between_cases = distributed.new_group(timeout=timeout)  # Its barrier cannot be taken for a case's collective.
    results = []
    for name, case in cases_of(device, Path(folder)).items():
        results.append(passes(case))
        print(f"rank {rank} {'passed' if results[-1] else 'FAILED'} {name}", flush=True)
        distributed.barrier(between_cases)
    distributed.destroy_process_group()
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
