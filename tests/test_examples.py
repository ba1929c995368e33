import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, *args):
    return subprocess.run([sys.executable, EXAMPLES / example, *args], capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inference(request, kind):
    if kind == "cuda":
        request.getfixturevalue("gpu")
    result = run("inference.py", "--device", kind, "--tokens", "1", "16")
    assert result.returncode == 0, result.stderr
    assert ("CPU back end" in result.stdout) == (kind == "cpu")
    assert re.findall(r"^ +(\d+) +[\d.]+ +[\d.]+$", result.stdout, re.MULTILINE) == ["1", "16"]
    assert "Every replay matches" in result.stdout
