"""Classifies the boxed objects of a COCO-format data set. An ordinary SageMaker script-mode script.

Train:     python -m prefect_training.example.train --data FOLDER --model-dir model --lr 0.003
Evaluate:  python -m prefect_training.example.train --data FOLDER --evaluate model
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from prefect_training import world
from prefect_training.coco.layout import SplitFiles, find_splits
from prefect_training.errors import InvalidInput, explained_exit

FORMAT_VERSION = 1
CROP = 24
MOST_CACHED_CROPS = 50_000  # About 90 MB. Larger sets are decoded afresh in each epoch.
CONTINUE_LATER = 75


class Box(NamedTuple):
    image: str
    bounds: tuple[float, float, float, float]
    category: str


def read_boxes(split: SplitFiles) -> list[Box]:
    def without_masks(item: dict[str, Any]) -> dict[str, Any]:
        item.pop("segmentation", None)
        return item

    document = json.loads(split.annotations.read_bytes(), object_hook=without_masks)
    names = {category["id"]: str(category["name"]) for category in document["categories"]}
    paths = {
        image["id"]: split.images / image["file_name"].replace("\\", "/") for image in document["images"]
    }
    present = {key: str(path) for key, path in paths.items() if path.is_file()}
    boxes = []
    for item in document.get("annotations", []):
        x, y, width, height = item.get("bbox") or (0, 0, 0, 0)
        image, category = present.get(item["image_id"]), names.get(item.get("category_id"))
        if image and category and min(width, height) >= 1 and not item.get("iscrowd"):
            boxes.append(Box(image, (x, y, x + width, y + height), category))
    return boxes


def unpack(archive: Path, folder: Path) -> Path:
    from prefect_training.archive import unarchive

    unarchive(archive, folder)
    return folder


def read_data(root: Path) -> tuple[list[Box], list[Box]]:
    """The training and validation boxes. With no second split, every fifth image is held out."""
    splits = [split for split in find_splits(root) if split.kind == "instances"]
    held_out = [split for split in splits[1:] if "val" in split.name.lower()] or splits[1:]
    training = read_boxes(splits[0]) if splits else []
    validation = read_boxes(held_out[0]) if held_out else []
    if not validation:
        images = set(sorted({box.image for box in training})[::5])
        validation = [box for box in training if box.image in images]
        training = [box for box in training if box.image not in images]
    if not training:
        raise InvalidInput(
            f"{root} needs at least two images with boxed objects. Try `prefect-training check-coco` on it."
        )
    return training, validation


@lru_cache(maxsize=1)
def decoded(path: str) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


class Crops(Dataset[tuple[Tensor, Tensor]]):
    """Indexed by a list of positions, it gives a batch. A category that the model lacks gets label -1."""

    def __init__(self, boxes: list[Box], classes: list[str]) -> None:
        labels = {name: label for label, name in enumerate(classes)}
        self.boxes = boxes
        self.labels = torch.tensor([labels.get(box.category, -1) for box in boxes])
        self.cache = self._cut(boxes) if len(boxes) <= MOST_CACHED_CROPS else None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, batch: list[int]) -> tuple[Tensor, Tensor]:
        pixels = self._cut([self.boxes[n] for n in batch]) if self.cache is None else self.cache[batch]
        return pixels, self.labels[batch]

    def load(self, batches: list[list[int]], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        cpus = int(os.environ.get("SM_NUM_CPUS", 1)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(8, cpus) if self.cache is None and cpus > 1 else 0
        for pixels, labels in DataLoader(self, batch_size=None, sampler=batches, num_workers=workers):
            yield pixels.to(device).permute(0, 3, 1, 2) / 127.5 - 1, labels.to(device)

    @staticmethod
    def _cut(boxes: list[Box]) -> Tensor:
        pixels = bytearray()
        for box in boxes:
            pixels += (
                decoded(box.image).crop(box.bounds).resize((CROP, CROP), Image.Resampling.BILINEAR).tobytes()
            )
        return torch.frombuffer(pixels, dtype=torch.uint8).view(-1, CROP, CROP, 3)


def network(width: int, classes: int) -> nn.Sequential:
    """Group norm, unlike batch norm, gives the same result however a batch is shared among ranks."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.MaxPool2d(2),
            nn.GroupNorm(1, outputs),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * width * (CROP // 8) ** 2, classes))


@torch.no_grad()
def accuracy(model: nn.Module, crops: Crops, w: world.ActiveWorld) -> float:
    batches = [batch.tolist() for batch in torch.split(torch.arange(len(crops)), 256)][w.rank :: w.size]
    correct = torch.zeros((), device=w.device)
    for pixels, labels in crops.load(batches, w.device):
        correct += (model(pixels).argmax(1) == labels).sum()
    dist.all_reduce(correct)
    return correct.item() / len(crops)


def save(path: Path, **contents: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".part")
    torch.save({"format_version": FORMAT_VERSION, **contents}, draft)
    draft.replace(path)


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InvalidInput(f"{path} does not exist. Name the folder that holds model.pt.")
    contents: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    if contents.get("format_version") != FORMAT_VERSION:
        raise InvalidInput(f"{path} was not written by this version of the example. Train again.")
    return contents


class Run:
    """A training run that can stop after any step and go on later, with any number of ranks."""

    def __init__(self, options: argparse.Namespace, classes: list[str], w: world.ActiveWorld) -> None:
        self.options, self.w = options, w
        torch.manual_seed(options.seed)
        self.model = network(options.width, len(classes)).to(w.device)
        self.parallel = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.Adam(self.model.parameters(), lr=options.lr)
            if options.optimizer == "adam"
            else torch.optim.SGD(self.model.parameters(), lr=options.lr, momentum=0.9)
        )
        names = ("lr", "width", "optimizer", "batch_size", "seed")
        self.settings = {"classes": classes, **{name: getattr(options, name) for name in names}}
        self.epoch, self.step, self.loss_sum = 0, 0, 0.0

    def say(self, line: str) -> None:
        if self.w.is_main:
            print(line, flush=True)

    def resume(self) -> None:
        path = self.options.checkpoint_dir and self.options.checkpoint_dir / "checkpoint.pt"
        # Only rank 0 reads it, since the nodes may not share a disk.
        shared = [load(path) if self.w.is_main and path and path.exists() else None]
        dist.broadcast_object_list(shared)
        if (state := shared[0]) is None:
            return
        if changed := [name for name, value in self.settings.items() if state["settings"][name] != value]:
            raise InvalidInput(f"{path} is from a run with another {changed[0]}. Delete it to start afresh.")
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.epoch, self.step, self.loss_sum = state["progress"]
        self.say(f"Resuming after {self.epoch} epochs and {self.step} steps.")

    def checkpoint(self) -> None:
        if self.w.is_main and self.options.checkpoint_dir:
            save(
                self.options.checkpoint_dir / "checkpoint.pt",
                settings=self.settings,
                model=self.model.state_dict(),
                optimizer=self.optimizer.state_dict(),
                progress=(self.epoch, self.step, self.loss_sum),
            )

    def train_epoch(self, crops: Crops, warned: threading.Event) -> float:
        """Returns the mean loss. If any rank is warned of a time limit, all stop after the same step."""
        w, shuffler = self.w, torch.Generator().manual_seed(self.options.seed * 100_003 + self.epoch)
        order = torch.randperm(len(crops), generator=shuffler)
        batches = torch.split(order, self.options.batch_size)[self.step :]
        shares = [batch[w.rank :: w.size].tolist() for batch in batches]
        # A rank with no share of a short batch must still take the step, with a loss of zero.
        loaded = crops.load([share or [0] for share in shares], w.device)
        for batch, share, (pixels, labels) in zip(batches, shares, loaded):
            loss = nn.functional.cross_entropy(self.parallel(pixels), labels, reduction="sum") * bool(share)
            self.optimizer.zero_grad()
            torch.autograd.backward(loss * w.size / len(batch))  # DDP divides by the number of ranks.
            self.optimizer.step()
            totals = torch.tensor([loss.item(), warned.is_set()], device=w.device)
            dist.all_reduce(totals)
            self.step, self.loss_sum = self.step + 1, self.loss_sum + totals[0].item()
            if totals[1]:
                self.checkpoint()
                self.say(f"Time is nearly up: saved after {self.epoch} epochs and {self.step} steps.")
                dist.barrier()
                raise SystemExit(CONTINUE_LATER)
        mean = self.loss_sum / len(crops)
        self.epoch, self.step, self.loss_sum = self.epoch + 1, 0, 0.0
        return mean


def train(options: argparse.Namespace, w: world.ActiveWorld, warned: threading.Event) -> None:
    boxes, held_out = read_data(options.data)
    classes = sorted({box.category for box in boxes})
    training, validation = Crops(boxes, classes), Crops(held_out, classes)
    chance = max(Counter(box.category for box in held_out).values()) / len(held_out)
    run = Run(options, classes, w)
    run.say(f"{len(boxes)} objects of {len(classes)} classes, {len(held_out)} held out; {w.size} rank(s).")
    run.say(f"Chance (always naming the commonest class) scores {chance:.4f}.")
    run.resume()
    if run.epoch >= options.epochs:
        run.say(f"epoch={run.epoch} val_accuracy={accuracy(run.model, validation, w):.4f}")
    while run.epoch < options.epochs:
        loss = run.train_epoch(training, warned)
        run.say(
            f"epoch={run.epoch} train_loss={loss:.4f} val_accuracy={accuracy(run.model, validation, w):.4f}"
        )
        run.checkpoint()
    if w.is_main:
        weights = run.model.cpu().state_dict()
        save(options.model_dir / "model.pt", weights=weights, width=options.width, classes=classes)


def evaluate(options: argparse.Namespace, w: world.ActiveWorld) -> None:
    saved = load(options.evaluate if options.evaluate.is_file() else options.evaluate / "model.pt")
    model = network(saved["width"], len(saved["classes"]))
    model.load_state_dict(saved["weights"])
    score = accuracy(model.to(w.device), Crops(read_data(options.data)[1], saved["classes"]), w)
    if w.is_main:
        print(f"val_accuracy={score:.4f}")


def parse(argv: list[str] | None) -> argparse.Namespace:
    env = os.environ
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--lr", type=float, default=0.003)
    parser.add_argument("--width", type=int, default=16, help="channels in the first layer")
    parser.add_argument("--optimizer", choices=["adam", "sgd"], default="adam")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", "--batch_size", type=int, default=32, help="over all ranks together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--data", type=Path, default=env.get("SM_CHANNEL_TRAINING"), help="a folder or an archive"
    )
    parser.add_argument("--model-dir", type=Path, default=env.get("SM_MODEL_DIR", "model"))
    parser.add_argument("--checkpoint-dir", type=Path, default=env.get("PREFECT_TRAINING_CHECKPOINT_DIR"))
    parser.add_argument("--evaluate", type=Path, metavar="MODEL", help="score this saved model; do not train")
    options = parser.parse_args(argv)
    if options.data is None:
        parser.error("give --data, or a channel named training")
    for name in ("lr", "width", "epochs", "batch_size"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    return options


def main(argv: list[str] | None = None) -> None:
    warned = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: warned.set())
    options = parse(argv)
    torch.set_num_threads(1)  # More would only slow the trials beside this one.
    with world.init() as w, tempfile.TemporaryDirectory() as scratch:
        if options.data.is_file() and options.data.suffix.lower() != ".json":
            options.data = w.once_per_node(unpack, options.data, Path(scratch, "data"))
        if options.evaluate:
            evaluate(options, w)
        else:
            train(options, w, warned)
        dist.barrier()  # The unpacked data must outlive its last reader.


if __name__ == "__main__":
    with explained_exit():
        main()
