#!/usr/bin/env python3
"""Packs WikiArt, from a folder of paintings or a folder for each style, shrunk to 512 pixels."""

from pathlib import Path

from preparation import make_parser, pack, refuse


def is_sorted_by_style(folder: Path) -> bool:
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__"))]
    styles = {entry.name for entry in entries if entry.is_dir()} - {"train", "val", "test"}
    has_paintings = any(entry.suffix.lower() in (".jpg", ".jpeg", ".png") for entry in entries)
    return len(styles) > 1 and not has_paintings


def main() -> None:
    args, extra = make_parser(__doc__).parse_known_args()
    if not args.download.is_dir():
        refuse(f"{args.download} is not a folder; download and unpack the data set first")
    inner = args.download / "wikiart"
    paintings = inner if inner.is_dir() else args.download
    options = {"--short-side": "512"}
    if is_sorted_by_style(paintings):
        options["--labels"] = "folders"
    pack("images", paintings, args.store, options, extra)


if __name__ == "__main__":
    main()
