"""Small COCO data sets."""

import json

from PIL import Image


def document(prefix="", names=("a.jpg", "b.jpg")):
    box = {"category_id": 7, "bbox": [2, 3, 10, 8], "area": 80, "iscrowd": 0}
    return {
        "info": {},
        "images": [
            {"id": n, "file_name": prefix + name, "width": 40, "height": 30}
            for n, name in enumerate(names, 1)
        ],
        "annotations": [
            {"id": 10 + n, "image_id": n, "segmentation": [[2, 3, 12, 3, 12, 11]], **box} for n in (1, 2)
        ],
        "categories": [{"id": 7, "name": "café"}],
    }


def write_split(root, file="annotations/instances_train.json", images="train", content=None):
    content = content or document()
    for image in content["images"]:
        path = root / images / image["file_name"]
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.linear_gradient("L").resize((40, 30)).save(path)
    (root / file).parent.mkdir(parents=True, exist_ok=True)
    (root / file).write_text(json.dumps(content))
    return root / file
