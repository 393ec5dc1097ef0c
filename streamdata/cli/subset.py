"""`streamdata subset`."""

from argparse import Namespace

from streamdata.cli.report import Report
from streamdata.datasets.opening import open_dataset
from streamdata.formats.text import decode_text, filled_lines


def run(args: Namespace) -> Report:
    """Joins first, so that the filter can use the table's columns."""
    if bool(args.join) != bool(args.on):
        raise ValueError("--join and --on go together: the table, and the column to match it by.")
    if args.column and not args.keys:
        raise ValueError("--column says what the --keys are of, and there are none.")
    if not args.output.endswith(".subset"):
        raise ValueError(f"The name of a subset ends in .subset, and {args.output} does not.")

    data = whole = open_dataset(args.dataset, root=args.root, split=args.split, registry=args.registry)
    if args.keys and args.column:
        data = data.select_keys(args.keys, column=args.column)
    elif args.keys:
        with open(args.keys, "rb") as file:
            data = data.select_keys(filled_lines(decode_text(file.read(), args.keys)))
    if args.join:
        ours, _, theirs = args.on.partition("=")
        data = data.join(args.join, on={ours: theirs or ours}, missing=args.missing, prefix=args.prefix)
    if args.where:
        data = data.where(args.where)
    data.save(args.output)
    facts = {"output": args.output, "samples": len(data), "of": len(whole)}
    return Report(facts, [f"Wrote {args.output}, with {len(data):,} of {len(whole):,} samples."])
