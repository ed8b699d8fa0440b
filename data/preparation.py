"""What the prepare_*.py scripts share: each finds a data set's files, then runs `lockstep pack`."""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Any other option, written after STORE, goes to `lockstep pack`.",
        allow_abbrev=False,
    )
    parser.add_argument("download", type=Path, metavar="DOWNLOAD", help="the unpacked download")
    parser.add_argument("store", type=Path, metavar="STORE", help="the store to make")
    return parser


def find(download: Path, patterns: list[str], expected: str) -> Path:
    """The shallowest match of the first pattern that has one, up to two folders down."""
    if not download.is_dir():
        refuse(f"{download} is not a folder; download and unpack the data set first")
    for pattern in patterns:
        for above in ("", "*/", "*/*/"):
            found = sorted(download.glob(above + pattern))
            if len({path.parent for path in found}) > 1:
                refuse(f"{download} has both {found[0]} and {found[-1]}; name the folder of one")
            if found:
                return found[0]
    refuse(f"{download} has no {expected}; name the folder that the download was unpacked into")


def find_lockstep() -> str:
    built = ROOT / "build" / "bin" / "lockstep"
    program = str(built) if built.exists() else shutil.which("lockstep")
    return program or refuse("lockstep is not built; run launch/setup first")


def pack(
    kind: str, source: Path, store: Path, defaults: Mapping[str, str | Path], extra: list[str]
) -> NoReturn:
    """Replaces this process with `lockstep pack`. An option in `extra` replaces its default."""
    given = {word.split("=")[0] for word in extra}
    options = [f"{name}={value}" for name, value in defaults.items() if name not in given]
    places = [str(source.absolute()), str(store.absolute())]
    command = [find_lockstep(), "pack", kind, *places, *options, *extra]
    print(shlex.join(command), file=sys.stderr, flush=True)
    os.execv(command[0], command)
