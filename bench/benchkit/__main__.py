"""Runs lockstep and its peer in turn. The last line of output is the result as JSON."""

import argparse
import importlib
import json
import pkgutil
import sys
import tempfile
from pathlib import Path

import benchmarks

from benchkit.measure import BINARY, ROOT, BenchError, Context, hardware


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but is {text!r}")
    return int(text)


def main() -> int:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(benchmarks.__path__)]
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("name", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        default=ROOT.parent / "shared" / "data",
        help="holds a folder for each kind of data, such as speech/ (default: ../shared/data)",
    )
    parser.add_argument("--rounds", type=positive, metavar="N", help="how often each side runs")
    arguments = parser.parse_args()
    try:
        if not BINARY.exists():
            raise BenchError(f"{BINARY} is missing; launch/setup builds it")
        benchmark = importlib.import_module("benchmarks." + arguments.name.replace("-", "_"))
        # Not in /tmp, which is often memory: a run can end with a checkpoint of gigabytes.
        with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "build") as work:
            result = benchmark.run(Context(arguments.data.resolve(), Path(work), arguments.rounds))
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return 130
    print(json.dumps({"benchmark": arguments.name, **result, "hardware": hardware()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
