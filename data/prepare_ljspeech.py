#!/usr/bin/env python3
"""Packs LJ Speech (Ito and Johnson, 2017), from the unpacked LJSpeech-1.1.tar.bz2."""

from preparation import find, make_parser, pack


def main() -> None:
    args, extra = make_parser(__doc__).parse_known_args()
    metadata = find(args.download, ["metadata.csv"], "metadata.csv")
    clips = find(metadata.parent, ["wavs/"], "wavs folder")
    # Going by the list makes a clip that the download lacks an error.
    pack("audio", clips, args.store, {"--sample-rate": "22050", "--files": metadata}, extra)


if __name__ == "__main__":
    main()
