"""Results as lines of text and as JSON."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from benchmarks.cases import Result


@dataclass(frozen=True)
class Summary:
    """One suite's speed-ups at one token count."""

    tokens: int
    cases: int
    geometric_mean: float
    worst: float
    worst_case: str


def summarize(results: Sequence[Result]) -> list[Summary]:
    """One summary for each token count, in ascending order."""
    summaries = []
    for tokens in sorted({result.tokens for result in results}):
        cases = [result for result in results if result.tokens == tokens]
        mean = statistics.geometric_mean(result.speedup for result in cases)
        worst = min(cases, key=lambda result: result.speedup)
        summaries.append(Summary(tokens, len(cases), mean, worst.speedup, worst.name))
    return summaries


def format_heading(suite: str, description: str) -> str:
    """The lines above a suite's cases."""
    return f"\n{suite}: {description}\n{'case':<16} {'tokens':>6} {'speed-up':>8}  microseconds per call"


def format_result(result: Result) -> str:
    """One case's line."""
    figures = [f"{name} {value:7.1f}" for name, value in {**result.microseconds, **result.extras}.items()]
    return f"{result.name:<16} {result.tokens:>6} {result.speedup:>8.3f}  {'  '.join(figures)}"


def format_summary(machine: Mapping[str, str], suites: Mapping[str, Sequence[Result]], failures: Sequence[str]) -> str:
    """The closing table: every suite's geometric mean and worst case at each token count."""
    lines = [
        "\nSpeed-up over the best peer (" + ", ".join(f"{key} {value}" for key, value in machine.items()) + ")",
        f"{'suite':<9} {'tokens':>6} {'cases':>5} {'geomean':>7} {'worst':>6}",
    ]
    for suite, results in suites.items():
        lines += [
            f"{suite:<9} {row.tokens:>6} {row.cases:>5} {row.geometric_mean:>7.3f} {row.worst:>6.3f}  {row.worst_case}"
            for row in summarize(results)
        ]
    lines += [f"FAILED, and not counted: {failure}" for failure in failures]
    return "\n".join(lines)


def to_json(
    machine: Mapping[str, str], suites: Mapping[str, Sequence[Result]], failures: Sequence[str]
) -> dict[str, object]:
    """Everything that is printed, and each run's times."""
    return {
        "machine": dict(machine),
        "suites": {
            suite: {
                "summary": [asdict(row) for row in summarize(results)],
                "cases": [
                    {**asdict(result), "microseconds": result.microseconds, "speedup": result.speedup}
                    for result in results
                ],
            }
            for suite, results in suites.items()
        },
        "failures": list(failures),
    }
