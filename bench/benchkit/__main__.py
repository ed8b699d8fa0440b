"""Runs lockstep and its peer in turn. The last line of output is the result as JSON."""

import argparse
import importlib
import json
import pkgutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import benchmarks

from benchkit.measure import BINARY, ROOT, BenchError, Context, absolute_path, hardware


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, but is {text!r}")
    return int(text)


def gpu_names() -> list[str]:
    import torch  # This import is slow, and most errors come before it is needed.

    if torch.cuda.device_count() == 0:
        raise BenchError(
            f"--device cuda needs a GPU, but PyTorch {torch.__version__} finds none; "
            "run this on a node that has one, through bench/run"
        )
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def choose_blas() -> str:
    from benchkit.blas import faster_blas  # It imports torch too.

    return faster_blas()


def main() -> int:
    names = [module.name.replace("_", "-") for module in pkgutil.iter_modules(benchmarks.__path__)]
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("name", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument(
        "--data",
        type=absolute_path,
        metavar="DIR",
        help="holds speech/, photos/ and paintings/ (default: made-up data)",
    )
    parser.add_argument("--rounds", type=positive, metavar="N", help="how often each side runs")
    parser.add_argument(
        "--seconds", type=positive, metavar="N", help="how long a round of goodput lasts"
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="where both sides compute"
    )
    parser.add_argument(
        "--compile",
        type=positive,
        nargs="?",
        const=900,
        metavar="SECONDS",
        help="add rounds with the peer under torch.compile, each at most this long (default: 900)",
    )
    parser.add_argument(
        "--blas",
        choices=("mkl", "openblas"),
        help="the peer's library for matrix products on the CPU (default: the faster here)",
    )
    arguments = parser.parse_args()
    try:
        if not BINARY.exists():
            raise BenchError(f"{BINARY} is missing; launch/setup builds it")
        benchmark = importlib.import_module("benchmarks." + arguments.name.replace("-", "_"))
        # A benchmark lists the flags that it honours in FLAGS.
        given = {"--device": arguments.device != "cpu", "--compile": arguments.compile}
        honoured = getattr(benchmark, "FLAGS", ())
        for flag, value in (
            given | {"--blas": arguments.blas, "--seconds": arguments.seconds}
        ).items():
            if value and flag not in honoured:
                raise BenchError(f"the benchmark {arguments.name} takes no {flag}; leave it out")
        gpus = gpu_names() if arguments.device == "cuda" else []
        # /tmp is often memory, and a run can end with a checkpoint of gigabytes.
        (ROOT / "build").mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "build") as work:
            data, rounds = arguments.data, arguments.rounds
            context = Context(data, Path(work), rounds, len(gpus), arguments.compile)
            context = replace(context, seconds=arguments.seconds)
            if gpus or "--blas" not in honoured:
                result = benchmark.run(context)
            else:
                blas = arguments.blas or choose_blas()
                result = {**benchmark.run(replace(context, blas=blas)), "peer_blas": blas}
            if context.made_up.exists():
                result["data"] = "made-up"
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.code
    except KeyboardInterrupt:
        return 130
    machine = {**hardware(), "gpus": gpus} if gpus else hardware()
    print(json.dumps({"benchmark": arguments.name, **result, "hardware": machine}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
