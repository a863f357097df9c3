"""`prefect-training check-coco` beside pycocotools' load, on a generated file shaped like COCO's train2017.

python bench/check_coco.py [--folder DIR] [--rounds N]     needs 5 GB of memory and the `bench` extra
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from unarchive import FULL_COCO, measure

ANNOTATIONS = 860_001
LOAD = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"
WITHOUT_MSGSPEC = """
import sys; sys.modules["msgspec"] = None
from prefect_training.coco.command import main; main(sys.argv[1:])
"""


def image(number):
    name = f"{number:012}.jpg"
    return {
        "license": 3,
        "file_name": name,
        "coco_url": f"http://images.example/train2017/{name}",
        "height": 480,
        "width": 640,
        "date_captured": "2013-11-14 16:28:13",
        "flickr_url": f"http://photos.example/4153/{number}_f34ec1943f_z.jpg",
        "id": number,
    }


def shapes(chance):
    """The text of an annotation up to its ids. As in COCO, one in a hundred is a crowd, in run lengths."""
    for number in range(5000):
        if crowd := number % 100 == 0:
            outline = {"counts": [chance.randrange(600) for _ in range(600)], "size": [480, 640]}
        else:
            outline = [[round(chance.uniform(0, 480), 2) for _ in range(2 * chance.randint(4, 47))]]
        box = [round(chance.uniform(1, 200), 2) for _ in range(4)]
        shape = {"segmentation": outline, "area": chance.uniform(1, 9999), "iscrowd": int(crowd), "bbox": box}
        yield json.dumps(shape, separators=(",", ": "))[:-1]


def make_data_set(root):
    chance = random.Random(0)
    pool = list(shapes(chance))
    (root / "train2017").mkdir()
    (root / "annotations").mkdir()
    for number in range(1, FULL_COCO + 1):
        with open(root / "train2017" / f"{number:012}.jpg", "wb") as file:
            file.truncate(160_000)
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    head = {"info": {}, "images": [image(n) for n in range(1, FULL_COCO + 1)], "categories": categories}
    with open(path := root / "annotations/instances_train2017.json", "w") as file:
        file.write(json.dumps(head, separators=(",", ": "))[:-1] + ',"annotations": [')
        for number in range(1, ANNOTATIONS + 1):
            ids = f'"image_id": {chance.randint(1, FULL_COCO)},"category_id": {chance.randint(1, 80)}'
            file.write(f'{"," * (number > 1)}{chance.choice(pool)},{ids},"id": {number}}}')
        file.write("]}")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where the data is generated (default: the temporary folder)")
    parser.add_argument("--rounds", type=int, default=2, help="each figure is the median of this many runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        file = make_data_set(Path(root))
        os.sync()
        ours = [Path(sys.executable).parent / "prefect-training", "check-coco", root]
        (split,) = json.loads(subprocess.check_output([*ours, "--json"]))["splits"]
        assert (split["images"], split["annotations"]) == (FULL_COCO, ANNOTATIONS)
        commands = {
            "pycocotools, load only": [sys.executable, "-c", LOAD, file],
            "check-coco": ours,
            "check-coco without msgspec": [sys.executable, "-c", WITHOUT_MSGSPEC, root],
        }
        rounds = [[measure(command) for command in commands.values()] for _ in range(options.rounds)]
        title = f"{file.stat().st_size / 1e6:.0f} MB, {ANNOTATIONS:,} annotations"
    rows = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    print(f"| {title} | time | ratio (goal 0.5) | peak memory | ratio (goal 0.5) |\n|---|---|---|---|---|")
    for name, (seconds, memory) in zip(commands, rows, strict=True):
        slower, larger = seconds / rows[0][0], memory / rows[0][1]
        print(f"| {name} | {seconds:.1f} s | {slower:.2f} | {memory:,.0f} MB | {larger:.2f} |")


if __name__ == "__main__":
    main()
