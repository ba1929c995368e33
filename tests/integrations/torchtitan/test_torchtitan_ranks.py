import re
import subprocess
import sys

import pytest
from checkout import HELPERS, script_environment
from two_ranks import assert_bf16_cases_pass

pytest.importorskip("torchtitan")

from torchtitan_ranks import checks_for

# The ranks are forked, which a process that has used CUDA cannot do.
ON_LOOPBACK = script_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_gloo_ranks_match_the_stock_experts_and_the_unsharded_layer(ranks, tmp_path):
    command = [sys.executable, HELPERS / "torchtitan_ranks.py", tmp_path, str(ranks)]
    done = subprocess.run(command, env=ON_LOOPBACK, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    names = [check.__name__ for check in checks_for(ranks)]
    assert names
    for rank in range(ranks):
        assert re.findall(rf"rank {rank} passed (\w+)", done.stdout) == names


@pytest.mark.slow
def test_two_ranks_match_the_stock_experts_and_the_unsharded_layer_in_bf16(place, tmp_path):
    assert_bf16_cases_pass("torchtitan_ranks", place, tmp_path)
