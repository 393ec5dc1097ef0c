"""What a command has to say, for people and for scripts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    facts: Any  # Printed with --json.
    lines: Sequence[str]
    found_faults: bool = False


SILENT = Report(None, [])  # Of a rank that leaves the report to rank 0.


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
