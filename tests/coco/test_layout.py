import shutil

import pytest

from prefect_training.coco.check import check_coco
from prefect_training.coco.layout import find_splits
from prefect_training.coco.prepare import prepare
from prefect_training.errors import InvalidInput
from tests.coco.making import document, write_split

# The annotation file, the image folder, and what file names start with.
LAYOUTS = {
    "official": ("annotations/instances_{}.json", "{}", ""),
    "official with images": ("annotations/instances_{}.json", "images/{}", ""),
    "annotations in their zip's folder": ("annotations_trainval/annotations/instances_{}.json", "{}", ""),
    "roboflow": ("{}/_annotations.coco.json", "{}", ""),
    "fiftyone": ("{}/labels.json", "{}/data", ""),
    "a folder for each split": ("{}/annotations/instances.json", "{}/images", ""),
    "one image folder": ("annotations/instances_{}.json", "images", ""),
    "plain names": ("{}.json", "images/{}", ""),
    "names from the root": ("annotations/instances_{}.json", ".", "pictures/{}/"),
    "names that hold the split": ("annotations/instances_{}.json", "images", "{}/"),
}


@pytest.mark.parametrize("wrapper", [".", "my data/coco"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, wrapper, tmp_path):
    root, expected = tmp_path / wrapper, []
    for name in ("train", "val"):
        file, images, prefix = (part.format(name) for part in LAYOUTS[layout])
        expected.append((name, "instances", write_split(root, file, images, document(prefix)), root / images))
    assert find_splits(tmp_path) == expected


def test_other_json_and_hidden_folders_are_not_taken_for_data(tmp_path):
    file = write_split(tmp_path)
    for folder in ("__MACOSX", ".unarchive/staging"):
        shutil.copytree(file.parent, tmp_path / folder / "annotations")
    shutil.copy(file, file.with_name("._instances_train.json"))
    shutil.copy(file, file.with_name("image_info_test2017.json"))
    file.with_name("instances_val_results.json").write_text('[{"image_id": 1, "score": 0.5}]')
    file.with_name("labels_train.json").write_text(file.read_text().replace("bbox", "attributes"))
    (tmp_path / "config.json").write_text('{"images": 5}')
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [split.annotations for split in find_splits(tmp_path)] == [file]


def test_one_annotation_file_finds_its_images(tmp_path):
    file = write_split(tmp_path)
    for report in (check_coco(file), check_coco(file.parent)):
        assert (report.root, report.errors) == (str(tmp_path), [])


def test_a_folder_with_no_annotations_says_what_was_expected(tmp_path):
    (error,) = check_coco(tmp_path).errors
    assert "_annotations.coco.json" in error


def test_official_val_alone_passes_but_no_other_split_may_lack_its_images(tmp_path):
    for name in ("train2017", "val2017"):
        write_split(
            tmp_path, f"annotations/instances_{name}.json", name, document(names=[f"{name}.jpg", "b.png"])
        )
    shutil.rmtree(tmp_path / "train2017")
    report = check_coco(tmp_path)
    assert ([split["name"] for split in report.splits], report.errors) == (["val2017"], [])
    assert "train2017 is left out" in report.warnings[0]
    (tmp_path / "annotations/instances_train2017.json").rename(tmp_path / "annotations/instances_mine.json")
    assert "images missing" in check_coco(tmp_path).errors[0]


@pytest.mark.parametrize("kept", [0, 100])
@pytest.mark.parametrize("layout", ["fiftyone", "plain names"])
def test_a_split_whose_file_was_cut_is_an_error(layout, kept, tmp_path):
    for name in ("val", "train"):
        file = write_split(tmp_path, *(part.format(name) for part in LAYOUTS[layout][:2]))
    file.write_text(file.read_text()[:kept])
    (error,) = check_coco(tmp_path).errors
    assert error.startswith(f"{file.relative_to(tmp_path)}: it is")


def test_a_file_that_ends_in_many_categories_is_found(tmp_path):
    content = document()
    content["images"][1]["note"] = "x" * 70_000
    content["categories"] += [{"id": n, "name": f"species {n}"} for n in range(10, 3000)]
    file = write_split(tmp_path, "train.json", "train", content)
    assert [split.annotations for split in find_splits(tmp_path)] == [file]


def test_several_annotation_files_are_not_taken_for_archives(tmp_path):
    files = [str(write_split(tmp_path, f"annotations/instances_{n}.json", n)) for n in ("train", "val")]
    with pytest.raises(InvalidInput, match=r"instances_train\.json is not an archive.*folder that holds"):
        prepare(files, str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()
