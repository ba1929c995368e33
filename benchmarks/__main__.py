"""The command line: run the chosen suites and report them."""

import argparse
import contextlib
import importlib.metadata
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch

from benchmarks import (
    adapter_suites,
    decode_suites,
    four_bit_suite,
    fp8_suites,
    gemm_suites,
    layer_suites,
    lora_suite,
    mma_suite,
    report,
)
from benchmarks.cases import Case, Result, describe, measure
from benchmarks.libraries import LIBRARIES
from benchmarks.options import output_file, positive
from benchmarks.workloads import FORMATS, MODELS, SHARDS, Selection, named_models

# A suite's docstring is its title in the report.
SUITES: dict[str, Callable[[Selection], Iterator[Case]]] = {
    "gemm": gemm_suites.gemm,
    "granite": gemm_suites.granite,
    "portable": gemm_suites.portable,
    "layer": layer_suites.layer,
    "dgrad": gemm_suites.dgrad,
    "wgrad": gemm_suites.wgrad,
    "training": layer_suites.training,
    "skew": layer_suites.skew,
    "lora": lora_suite.lora,
    "adapters": adapter_suites.adapters,
    "fp8-row": fp8_suites.row,
    "fp8-block": fp8_suites.block,
    "fp8-layer": fp8_suites.layer,
    "four_bit": four_bit_suite.four_bit,
    "mma": mma_suite.mma,
    "decode": decode_suites.decode,
    "decode-shards": decode_suites.shards,
    "decode-compiled": decode_suites.compiled,
    "routed": decode_suites.routed,
}
# Without --models, every other suite runs on `MODELS`.
_OWN_MODELS = {"decode-shards": SHARDS, "decode-compiled": named_models(), "routed": MODELS | SHARDS}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Read the command line. With no suite named, all are chosen."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time moe_gemm beside its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--runs", type=positive, default=3, help="a case's figure is their median (default: 3)")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[], help="in place of each suite's own counts")
    parser.add_argument("--models", nargs="+", choices=named_models(), default=[], help="in place of each suite's own")
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=FORMATS, help="for the suites that have several"
    )
    parser.add_argument("--peers", nargs="+", choices=LIBRARIES, default=[], help="installed libraries to race as well")
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(argv)
    # Python 3.11's argparse rejects an empty list of positionals if they have `choices`.
    for suite in arguments.suites:
        if suite not in SUITES:
            parser.error(f"unknown suite {suite!r}; choose from {', '.join(SUITES)}")
    arguments.suites = list(dict.fromkeys(arguments.suites or SUITES))
    return arguments


def run(
    arguments: argparse.Namespace, device: torch.device, machine: dict[str, str], absent: Sequence[str] = ()
) -> int:
    """Measure and print every chosen case. `absent` are notes on missing libraries. Returns 1 if anything failed."""
    results: dict[str, list[Result]] = {suite: [] for suite in arguments.suites}
    failures = list(absent)
    try:
        for suite in arguments.suites:
            print(report.format_heading(suite, SUITES[suite].__doc__ or ""), flush=True)
            models = [named_models()[name] for name in arguments.models or _OWN_MODELS.get(suite, MODELS)]
            selection = Selection(device, models, arguments.tokens, arguments.peers, arguments.formats)
            torch.manual_seed(0)
            for case in SUITES[suite](selection):
                try:
                    result = measure(case, arguments.runs)
                except Exception as error:  # One case that is wrong or does not fit should not cost the others.
                    traceback.print_exc()
                    failures.append(f"{suite} {case.name} {case.tokens}: {describe(error)}")
                else:
                    results[suite].append(result)
                    failures += [f"{suite} {case.name} {case.tokens}: {line}" for line in result.rival_failures]
                    print(report.format_result(result), flush=True)
                # The case's graphs are gone; hand their pools back before the next one's inputs are made.
                del case
                torch.cuda.empty_cache()
    finally:
        print(report.format_summary(machine, results, failures), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report.to_json(machine, results, failures), indent=1) + "\n")
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the benchmarks on the current GPU."""
    arguments = parse_arguments(argv)
    if not torch.cuda.is_available():
        print("The benchmarks time CUDA graphs, and torch finds no GPU here.", file=sys.stderr)
        return 2
    machine = {"GPU": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        machine["transformers"] = importlib.metadata.version("transformers")
    absent = []
    for name in arguments.peers:
        try:
            machine[name] = LIBRARIES[name].load().__version__
        except Exception as error:  # Some libraries build or probe things as they are imported.
            absent.append(f"--peers {name}: {describe(error)}. docs/benchmarks.md says how to get it.")
            print(f"Running without it: {absent[-1]}", file=sys.stderr)
    arguments.peers = [name for name in arguments.peers if name in machine]
    return run(arguments, torch.device("cuda", torch.cuda.current_device()), machine, absent)


if __name__ == "__main__":
    sys.exit(main())
