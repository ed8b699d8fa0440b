"""Draws pictures of shapes into FOLDER/pictures, with FOLDER/masks and FOLDER/tags.jsonl."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE, COUNT, OUTLINE = 48, 400, 255
# A mask has 0 for the background, and then these from 1: a name, its corners and its usual colour.
SHAPES = [
    ("circle", 32, (190, 80, 70)),
    ("square", 4, (80, 170, 80)),
    ("triangle", 3, (80, 90, 190)),
]

folder, draws = Path(sys.argv[1]), random.Random(0)
for part in ("pictures", "masks"):
    (folder / part).mkdir(parents=True, exist_ok=True)
with (folder / "tags.jsonl").open("w") as table:
    for number in range(COUNT):
        picture = Image.new("RGB", (SIDE, SIDE), (draws.randint(20, 235),) * 3)
        mask = Image.new("L", picture.size)
        chosen = draws.sample(range(len(SHAPES)), draws.randint(1, 2))
        for index in chosen:
            _, corners, usual = SHAPES[index]
            around = (draws.randint(10, 38), draws.randint(10, 38), draws.randint(8, 13))
            shape = (around, corners, draws.randint(0, 359))
            colour = tuple(level + draws.randint(-40, 40) for level in usual)
            ImageDraw.Draw(picture).regular_polygon(*shape, fill=colour)
            ImageDraw.Draw(mask).regular_polygon(*shape, fill=index + 1, outline=OUTLINE)
        name = f"{number:03}.png"
        picture.save(folder / "pictures" / name)
        mask.save(folder / "masks" / name)
        print(json.dumps({"file_name": name, "tags": [SHAPES[i][0] for i in chosen]}), file=table)
