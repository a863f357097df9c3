import json
import os
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from prefect_training.cli import main
from prefect_training.coco.check import check_coco
from tests.archive.making import contents, pack
from tests.coco.making import document, write_split
from tests.support.processes import REPOSITORY

GONE = object()
# Which list's first entry changes, the change, and words of the one error or warning that results.
ERRORS = [
    ("annotations", {"id": 12}, "duplicate annotation ids: 1 (id 12)"),
    ("annotations", {"id": GONE}, "without an id: 1 (position 0 on image 1)"),
    ("annotations", {"image_id": "1"}, 'annotation 11 has image_id "1" but the image has id 1'),
    ("images", {"id": "1"}, 'annotation 11 has image_id 1 but the image has id "1"'),
    ("annotations", {"image_id": 99}, "annotation 11 has image_id 99"),
    ("annotations", {"category_id": 0}, "annotation 11 has category_id 0"),
    ("annotations", {"bbox": [1, 2, 3]}, "not four finite numbers"),
    ("annotations", {"bbox": ["1", "2", "3", "4"]}, "not four finite numbers"),
    ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "not four finite numbers"),
    ("annotations", {"bbox": [9, 9, -3, 4]}, "negative width or height: 1 (annotation 11)"),
    ("annotations", {"bbox": GONE, "segmentation": []}, "neither a bbox nor"),
    ("annotations", {"segmentation": [1, 2, 3, 4, 5, 6]}, "neither a list of polygons"),
    ("annotations", {"keypoints": [1, 2]}, "keypoint lists"),
    ("images", {"file_name": "no\x1b.jpg"}, '1 ("no\\u001b.jpg")'),
    ("images", {"file_name": GONE}, "without a file_name"),
]
WARNINGS = [
    ("annotations", {"id": 0}, "with id 0"),
    ("annotations", {"segmentation": [[1, 2, 3, 4]]}, "under three points"),
    ("annotations", {"bbox": [1, 2, 3, 0]}, "width or height of 0"),
    ("annotations", {"bbox": [20, 20, 39, 29]}, "outside their image"),
    ("annotations", {"bbox": []}, "no bbox"),
    ("annotations", {"area": GONE}, "without area"),
    ("annotations", {"image_id": 2}, "no annotations: 1 (image 1)"),
    ("images", {"width": None}, "positive width"),
    ("images", {"file_name": "b.jpg"}, "more than one image"),
]


@pytest.fixture(params=["msgspec", "standard library"])
def parser(request, monkeypatch):
    if request.param != "msgspec":
        monkeypatch.setitem(sys.modules, "msgspec", None)


def check_changed(root, where, change, deep=False):
    content, file = document(), write_split(root)
    content[where][0] = {
        key: value for key, value in (content[where][0] | change).items() if value is not GONE
    }
    file.write_text(json.dumps(content))
    return check_coco(root, deep=deep)


def counts(report):
    return [
        tuple(s[key] for key in ("name", "kind", "images", "annotations", "categories"))
        for s in report.splits
    ]


@pytest.mark.parametrize(("where", "change", "words"), ERRORS)
def test_errors(where, change, words, parser, tmp_path):
    (error,) = check_changed(tmp_path, where, change).errors
    assert error.startswith("annotations/instances_train.json: ")
    assert words in error


@pytest.mark.parametrize(("where", "change", "words"), WARNINGS)
def test_warnings(where, change, words, parser, tmp_path):
    report = check_changed(tmp_path, where, change)
    (warning,) = report.warnings
    assert (words in warning, report.errors) == (True, [])


def test_wide_ids_and_run_lengths_are_fine(parser, tmp_path):
    change = {"id": 900100000000 * 10**9, "iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [30, 40]}}
    report = check_changed(tmp_path, "annotations", change)
    assert (report.errors, report.warnings, report.splits[0]["classes"]) == ([], [], {"café": 2})


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        ({"counts": [7, 2, 4, 2, 90], "size": [30, 40]}, "add up to 105 of 1,200 pixels"),
        ({"counts": [1000, 201], "size": [30, 40]}, "add up to 1,201 of 1,200"),
        ({"counts": [1201, -1], "size": [30, 40]}, "not whole numbers"),
        ({"counts": [0.5, 1199.5], "size": [30, 40]}, "not whole numbers"),
        ({"counts": None, "size": [30, 40]}, "not whole numbers"),
        ({"counts": [1200], "size": [40, 30]}, "[height, width] is [30, 40]"),
        ({"counts": [1200], "size": 1200}, "has the size 1200"),
        ({"counts": "72", "size": [30, 40]}, "add up to 9 of"),
        ({"counts": "b'`U1'", "size": [30, 40]}, "cannot be decoded"),
        ({"counts": "`U", "size": [30, 40]}, "cannot be decoded"),
        ([[2, 3, 12, 3, 12, None]], "not numbers"),
        ([[2, 3, 12, 3, 12, float("nan")]], "not numbers"),
        ([[2, 3, 12, 3, 12, 1e9]], "million pixels"),
        ([[[2, 3], [12, 3], [12, 11]]], "not numbers"),
    ],
)
def test_the_deep_check_names_masks_that_pycocotools_would_misread(mask, words, parser, tmp_path):
    (error,) = check_changed(tmp_path, "annotations", {"segmentation": mask}, deep=True).errors
    assert "(annotation 11" in error
    assert words in error


# The text is the runs 7, 5, 4, 2, 1182: its fourth is stored as -3, and its fifth as 1178.
@pytest.mark.parametrize("counts", [[7, 5, 4, 2, 1182], "754MjT1"])
def test_sound_run_lengths_pass_the_deep_check(counts, parser, tmp_path):
    change = {"segmentation": {"counts": counts, "size": [30, 40]}}
    report = check_changed(tmp_path, "annotations", change, deep=True)
    assert (report.errors, report.warnings) == ([], [])


def test_the_deep_check_names_an_empty_mask_among_others(tmp_path):
    (warning,) = check_changed(tmp_path, "annotations", {"segmentation": []}, deep=True).warnings
    assert "no mask, where others have one: 1 (annotation 11)" in warning


@pytest.mark.parametrize(
    ("file", "folder"),
    [("lvis_v1_val.json", ""), ("annotations/lvis_v1_val.json", "images"), ("lvis/lvis_v1_val.json", "coco")],
)
@pytest.mark.parametrize("padding", [0, 100_000])
def test_lvis_images_are_found_by_their_urls(file, folder, padding, parser, tmp_path):
    content = document(names=["train2017/1.jpg", "val2017/2.jpg"])
    path = write_split(tmp_path, file, folder, content)
    for image in content["images"]:
        image["coco_url"] = f"http://images.cocodataset.org/{image.pop('file_name')}"
    content["info"] = {"description": "x" * padding}
    content["categories"][0] |= {"def": "x" * padding, "synset": "cafe.n.01", "instance_count": 2}
    path.write_text(json.dumps(content))
    for location in (tmp_path, path):
        report = check_coco(location, deep=True)
        assert (report.errors, report.notes, counts(report)) == (
            [],
            [],
            [("lvis_v1_val", "instances", 2, 2, 1)],
        )
        assert report.splits[0]["image_folder"] == str(tmp_path / folder)
    (tmp_path / folder / "val2017/2.jpg").unlink()
    assert '1 ("val2017/2.jpg")' in check_coco(tmp_path).errors[0]


def test_an_empty_file_name_beside_a_url(tmp_path):
    content = document(names=["val2017/1.jpg", "val2017/2.jpg"])
    path = write_split(tmp_path, "annotations/instances_val2017.json", "", content)
    for image in content["images"]:
        image |= {"coco_url": f"http://images.cocodataset.org/{image['file_name']}", "file_name": ""}
    path.write_text(json.dumps(content))
    assert check_coco(tmp_path).errors == []


@pytest.mark.parametrize(("where", "noun"), [("images", "image"), ("categories", "category")])
def test_duplicates_are_counted_with_a_few_examples(where, noun, tmp_path):
    content = document()
    content[where] += [content[where][0] | {"id": 100 + n // 2} for n in range(20)]
    write_split(tmp_path, content=content)
    assert (
        f"duplicate {noun} ids: 10 (id 100, id 101, id 102, id 103, id 104, ...)"
        in check_coco(tmp_path).errors[0]
    )


def test_boxes_in_fractions_and_splits_that_disagree(tmp_path):
    write_split(tmp_path)
    content = document() | {"categories": [{"id": 7, "name": "tea"}]}
    for annotation in content["annotations"]:
        annotation["bbox"] = [0.1, 0.1, 0.5, 0.5]
    write_split(tmp_path, "annotations/instances_val.json", "val", content)
    renamed, fractions = check_coco(tmp_path).warnings
    assert 'id 7 is "tea" here and "café" there' in renamed
    assert "not fractions" in fractions


def test_captions_and_panoptic_files(tmp_path):
    captions = [{"id": 1, "image_id": 1, "caption": "A cup."}, {"id": 2, "image_id": 2}]
    write_split(tmp_path, "annotations/captions_train.json", content=document() | {"annotations": captions})
    segment = document()["annotations"][0]
    masks = [{"image_id": n, "file_name": f"{n}.png", "segments_info": [segment] * n} for n in (1, 2)]
    write_split(tmp_path, "annotations/panoptic_train.json", content=document() | {"annotations": masks})
    (tmp_path / "annotations/panoptic_train").mkdir()
    (tmp_path / "annotations/panoptic_train/1.png").write_bytes(b"mask")
    caption, duplicate, mask = check_coco(tmp_path).errors
    assert "not text: 1 (annotation 2)" in caption
    assert "(image 2 segment 11)" in duplicate
    assert 'missing: 1 ("2.png")' in mask


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{"images": [{"id": 1', "is cut short"),
        (b"", "is cut short"),
        (b'{"images": [,]}', "line 1 column 13"),
        (b"\xff\xd8\xff\xe0 a JPEG", "not valid JSON"),
        (b'{"images": ' + b"[" * 100_000, "not valid JSON"),
        (b'{"images": {}, "annotations": []}', "lists no images"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_one_error(data, words, parser, tmp_path):
    write_split(tmp_path).write_bytes(data)
    (error,) = check_coco(tmp_path).errors
    assert words in error


def test_a_test_split_needs_no_labels_and_an_unused_split_no_images(tmp_path):
    unlabelled = {key: value for key, value in document().items() if key != "annotations"}
    write_split(tmp_path)
    write_split(tmp_path, "annotations/instances_test.json", "test", unlabelled)
    write_split(
        tmp_path, "annotations/instances_val.json", "val", document() | {"images": [], "annotations": []}
    )
    assert check_coco(tmp_path).errors == []
    write_split(tmp_path, content=unlabelled)
    assert 'no "annotations"' in check_coco(tmp_path).errors[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize(("separator", "accents"), [("\\", "NFC"), ("/", "NFD")])
def test_other_ways_of_saving_read_as_the_clean_file(encoding, separator, accents, parser, tmp_path):
    content = document("été/")
    file = write_split(tmp_path, "labels.json", "data", content)
    clean = check_coco(tmp_path)
    for image in content["images"]:
        image["file_name"] = unicodedata.normalize(accents, image["file_name"].replace("/", separator))
    file.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding=encoding, newline="\r\n")
    report = check_coco(tmp_path)
    assert (clean.errors, clean.notes, len(report.notes)) == ([], [], 1 + (encoding != "utf-8"))
    assert report._replace(notes=[]) == clean


def test_windows_1252_reads_as_the_clean_file(tmp_path):
    file = write_split(tmp_path, "labels.json", "data", content := document("été/"))
    clean = check_coco(tmp_path)
    file.write_text(json.dumps(content, ensure_ascii=False), encoding="cp1252")
    assert check_coco(tmp_path)._replace(notes=[]) == clean


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just(10**400)
values = st.recursive(
    leaves, lambda v: st.lists(v, max_size=4) | st.dictionaries(st.just("id"), v), max_leaves=6
)
FIELDS = "id image_id category_id bbox segmentation keypoints segments_info caption file_name width name"


@given(
    st.sampled_from(["instances", "captions", "panoptic"]),
    st.sampled_from(["images", "annotations", "categories"]),
    values
    | st.dictionaries(st.sampled_from(FIELDS.split()), values | st.lists(leaves, min_size=4, max_size=4)),
    st.booleans(),
)
@settings(max_examples=120)
def test_any_value_anywhere_gives_one_report_from_both_parsers(tmp_path_factory, kind, where, change, deep):
    root, content = tmp_path_factory.getbasetemp() / f"any-{kind}", document()
    file = write_split(root, f"annotations/{kind}_train.json")
    content[where][0] = content[where][0] | change if isinstance(change, dict) else change
    file.write_text(json.dumps(content))
    report = check_coco(root, deep=deep)
    assert counts(report) == [("train", kind, 2, 2, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "msgspec", None)
        assert check_coco(root, deep=deep) == report


def test_only_the_deep_check_opens_images(tmp_path):
    names = ["turned.jpg", "png.jpg", "cut.jpg", "small.jpg", "good.png"]
    write_split(tmp_path, content=document(names=names))
    folder, exif = tmp_path / "train", Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 40)).save(folder / "turned.jpg", exif=exif)
    Image.new("RGB", (40, 30)).save(folder / "png.jpg", "PNG")
    Image.new("RGB", (20, 15)).save(folder / "small.jpg")
    os.truncate(folder / "cut.jpg", (folder / "cut.jpg").stat().st_size - 30)
    assert check_coco(tmp_path).errors == []
    report = check_coco(tmp_path, deep=True)
    (cut, small), (_, turned, png) = report.errors, report.warnings
    assert 'cannot be decoded: 1 ("cut.jpg"' in cut
    assert '"small.jpg" is stored as 20x15 and listed as 40x30' in small
    assert 'EXIF rotates, swapping width and height: 1 ("turned.jpg"' in turned
    assert '"png.jpg" is PNG' in png
    os.truncate(folder / "good.png", 0)
    assert 'empty image files: 1 ("good.png")' in check_coco(tmp_path).errors[0]


@pytest.mark.parametrize(
    ("path", "first_splits", "errors"),
    [
        ("tiny_coco", [("train2017", "instances", 50, 470, 80), ("val2017", "instances", 50, 382, 80)], []),
        ("datumaro_coco_roboflow", [("train", "instances", 1, 1, 3), ("val", "instances", 1, 2, 3)], []),
        ("cvat_potato", [("default", "instances", 50, 1414, 1)], ["images missing"]),
        ("panoptic_examples.json", [("examples", "panoptic", 2, 2, 133)], ["images missing"]),
        ("terrain1_coco.json", [("terrain1_coco", "instances", 1, 7, 1)], ["images missing"]),
    ],
)
def test_real_data_sets(path, first_splits, errors, parser, shared_data):
    report = check_coco(shared_data / "coco" / path, deep=True)
    assert counts(report)[:2] == first_splits
    assert [error.split(": ")[1][:14] for error in report.errors] == errors
    assert any('no "info"' in warning for warning in report.warnings) == path.startswith("terrain")


def test_the_command_prints_json_and_fails_on_errors(tmp_path, capsys):
    write_split(tmp_path)
    (tmp_path / "train/a.jpg").unlink()
    with pytest.raises(SystemExit, match="2"):
        main(["check-coco", str(tmp_path), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert {"name": "train", "images": 2, "annotations": 2, "categories": 1}.items() <= printed["splits"][
        0
    ].items()
    assert (len(printed["errors"]), printed["warnings"]) == (1, [])


def test_the_command_takes_an_archive_with_only_the_standard_library(tmp_path):
    write_split(tmp_path / "coco")
    command = [
        sys.executable,
        "-S",
        "-m",
        "prefect_training.coco",
        pack(tmp_path / "a.zip", contents(tmp_path)),
    ]
    printed = subprocess.check_output(command, env={"PYTHONPATH": str(REPOSITORY / "src")}, text=True)
    assert printed.split()[5:] == ["train", "instances", "2", "2", "1", "No", "errors."]
