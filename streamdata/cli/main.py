"""Running a command, and turning whatever goes wrong into one line and an exit code."""

import io
import json
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from importlib import import_module

from streamdata.cli.arguments import make_parser
from streamdata.cli.report import SILENT, Report
from streamdata.errors import DataError, printable
from streamdata.redaction import redact, redact_within, redacting_errors

FAULTY_DATA, MISTAKE, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = make_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(), redacting_errors():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            logging.basicConfig(format="streamdata: %(message)s")
            # Imported only now, so that `--help` and mistakes need not wait for torch.
            report: Report = import_module(f"streamdata.cli.{args.module}").run(args)
        if report is SILENT:
            return 0
        if args.json:
            print(json.dumps(redact_within(report.facts), indent=2), flush=True)
        else:
            print("\n".join(printable(redact(line)) for line in report.lines), flush=True)
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except DataError as error:
        _say("error", f"{error.problem} {error.command_remedy}".rstrip())
        return FAULTY_DATA
    except (OSError, ValueError, MemoryError) as error:
        _say("error", error)
        return MISTAKE if isinstance(error, ValueError) else FAULTY_DATA
    except BrokenExecutor:
        _say("error", "A worker was killed, perhaps for want of memory. Try fewer --workers.")
        return FAULTY_DATA
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return INTERRUPTED
    return FAULTY_DATA if report.found_faults else 0


def _say(kind: str, message: object) -> None:
    print(f"streamdata: {kind}: {printable(redact(str(message)))}", file=sys.stderr)
