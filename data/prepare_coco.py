#!/usr/bin/env python3
"""Packs one split of COCO's pictures (Lin et al., 2014), such as the unpacked train2017.zip."""

from preparation import find, make_parser, pack


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--split", choices=["train", "val", "test", "unlabeled"], default="train")
    args, extra = parser.parse_known_args()
    names = [f"{args.split}{year}" for year in (2017, 2015, 2014)]
    pictures = args.download
    if pictures.resolve().name not in names:
        folders = [f"{name}/" for name in names]
        pictures = find(args.download, folders, f"{names[0]} or {names[-1]} folder")
    # No side is over 640 pixels, so the files are kept as they are.
    pack("images", pictures, args.store, {}, extra)


if __name__ == "__main__":
    main()
