"""Inputs that must give the right values, or an error that names the ambiguity."""

import struct
import subprocess
import sys
import zlib
from pathlib import PureWindowsPath

import numpy as np
import pytest
from data_support import (
    assert_rejected,
    get_ids_by_split,
    get_labels_by_id,
    has_note,
    read_dataset,
    write_files,
)
from PIL import Image

from mlat.data.bit_depth import PixelRangeError
from mlat.data.concatenation import concatenate_datasets
from mlat.data.formats.yolo_config import get_label_directory
from mlat.data.images import load_images, load_pixels
from mlat.data.label_matrix import IGNORED
from mlat.metrics import compute_classification_scores

VERIFIED_TABLE = "ImageID,Source,LabelName,Confidence\na,v,cat,1\na,v,dog,0\nb,v,cat,0\nc,v,dog,1\n"

VERIFIED_GROUND_TRUTH = [[1, 0], [0, IGNORED], [IGNORED, 1]]


def write_table(directory, text):
    return write_files(directory, {"labels.csv": text}) / "labels.csv"


@pytest.mark.parametrize(
    ("heading", "columns"),
    [
        ("Confidence", None),
        ("Confidence", ("LabelName",)),
        ("is_present", None),
        ("ok", ("LabelName", "ok")),
    ],
)
def test_csv_reader_distinguishes_negatives_from_unlisted_labels(tmp_path, heading, columns):
    path = write_table(tmp_path, VERIFIED_TABLE.replace("Confidence", heading))
    assert read_dataset(path, label_columns=columns).ground_truth.tolist() == VERIFIED_GROUND_TRUTH


def test_csv_reader_rejects_ambiguous_presence_column(tmp_path):
    path = write_table(tmp_path, VERIFIED_TABLE.replace("Confidence", "ok"))
    assert_rejected(path, "'LabelName,ok'", label_columns=("LabelName",))
    assert get_labels_by_id(read_dataset(path, skip_columns=("ok",)))["a"] == {"cat", "dog"}
    fractional_path = write_table(
        tmp_path, VERIFIED_TABLE.replace(",1\n", ",0.9\n").replace(",0\n", ",.1\n")
    )
    assert_rejected(fractional_path, "line 2", "0.9")


def test_csv_reader_defaults_to_absent_without_negatives(tmp_path):
    path = write_table(tmp_path, "ImageID,LabelName,Confidence\na,cat,1\nb,dog,1\n")
    assert read_dataset(path).ground_truth.tolist() == [[1, 0], [0, 1]]


def test_csv_reader_ignores_conflicting_verifications(tmp_path):
    assert read_dataset(write_table(tmp_path, VERIFIED_TABLE + "a,w,cat,0\n")).ground_truth[
        0
    ].tolist() == [
        IGNORED,
        0,
    ]


def test_merge_ignores_label_missing_from_verified_file(tmp_path):
    test_table = "ImageID,LabelName,Confidence\nd,yak,0\n"
    data = read_dataset(
        write_files(tmp_path, {"train.csv": VERIFIED_TABLE, "test.csv": test_table})
    )
    assert data.ground_truth[[0, 3]].tolist() == [[1, 0, IGNORED], [IGNORED, IGNORED, 0]]


TABLE = "file,cat,dog\n" + "".join(f"{name}.png,1,0\n" for name in "abcd")

EXPECTED_SPLITS = {"train": {"a.png", "b.png"}, "val": {"c.png"}, "test": {"d.png"}}

SPLIT_FILES = {
    "lists": {"train.txt": "a.png\nb.png", "val.txt": "c.png", "test_list.txt": "d.png\r\n\r\n"},
    "trainval": {"trainval.txt": "a\nb\nc", "val.txt": "c", "Test.txt": "images\\D.PNG"},
    "subdirectory": {"splits/valid.csv": "file\nc.png", "splits/test.csv": 'file\n"d.png"'},
    "celeba": {"Eval/list_eval_partition.txt": "a.png 0\nb.png 0\nc.png 1\nd.png 2\n"},
    "kaggle": {"list_eval_partition.csv": "image_id,partition\na.png,0\nc.png,1\nd.png,2\n"},
    "indexed": {"val.txt": ",file\n0,c.png", "test.txt": ",file\n0,d.png"},
    "names": {"split.csv": "file;split\na.png;train\nc.png;Validation\nd.png;test\n"},
}


@pytest.mark.parametrize("files", SPLIT_FILES.values(), ids=SPLIT_FILES)
def test_split_files_define_splits(tmp_path, files):
    path = write_table(write_files(tmp_path, files), TABLE)
    assert (
        get_ids_by_split(read_dataset(path))
        == get_ids_by_split(read_dataset(tmp_path))
        == EXPECTED_SPLITS
    )


def test_partition_table_accepts_reordered_and_float_columns(tmp_path):
    partition = "partition,file,age\n0.0,a.png,3\n1.0,c.png,4\n2.0,d.png,5"
    path = write_table(write_files(tmp_path, {"partition.csv": partition}), TABLE)
    assert get_ids_by_split(read_dataset(path)) == EXPECTED_SPLITS


def test_partition_table_is_found_from_annotation_directory(tmp_path):
    attributes = "4\nBald Young\n" + "".join(f"{name}.png  1 -1\n" for name in "abcd")
    write_files(tmp_path, {"Anno/list_attr_celeba.txt": attributes, **SPLIT_FILES["celeba"]})
    assert get_ids_by_split(read_dataset(tmp_path)) == EXPECTED_SPLITS


def test_split_files_partition_trainval_and_preserve_test(tmp_path):
    write_files(
        tmp_path, {"train_val_list.txt": "a.png\nb.png\nc.png", "test_list.txt": "c.png\nd.png"}
    )
    data = read_dataset(write_table(tmp_path, TABLE))
    splits = get_ids_by_split(data)
    assert splits["test"] == {"c.png", "d.png"}
    assert splits["train"] | splits["val"] == {"a.png", "b.png"}
    assert has_note(data, "two splits", "c.png")


@pytest.mark.parametrize(
    "files",
    [{"test_1.txt": "a.png", "test_2.txt": "b.png"}, {"train_test_split.txt": "a.png 1\nb.png 0"}],
)
def test_open_data_rejects_ambiguous_split_files(tmp_path, files):
    path = write_table(write_files(tmp_path, files), TABLE)
    assert_rejected(path, '`split_by="seed"`')
    assert has_note(read_dataset(path, split_by="seed"), "split by seed")


def test_csv_reader_requires_blank_cells_option_with_negatives(tmp_path):
    path = write_table(tmp_path, "Path,a,b\nx.png,1.0,\ny.png,0.0,-1.0\n")
    assert_rejected(path, "blank_cells", unknown_value="-1")
    assert_rejected(path, "'none'", unknown_value="-1", blank_cells="none")
    for blank_cells, expected in [("absent", 0), ("unknown", IGNORED)]:
        data = read_dataset(path, unknown_value="-1", blank_cells=blank_cells)
        assert data.ground_truth.tolist() == [[1, expected], [0, IGNORED]]


def test_csv_reader_treats_blank_as_absent_without_negatives(tmp_path):
    path = write_table(tmp_path, "Path,a,b\nx.png,1,\ny.png,,-1\n")
    assert read_dataset(path, unknown_value="-1").ground_truth.tolist() == [[1, 0], [0, IGNORED]]


def test_average_precision_is_none_without_negatives():
    ground_truth = np.array([[1, 1], [IGNORED, 0]], dtype=np.int8)
    scores = compute_classification_scores(
        np.array([[0.0, 0], [1, 1]]), ground_truth, [0.5, 0.5], "ab"
    )
    assert (scores["ap"], scores["map"]) == ({"a": None, "b": 0.5}, 0.5)


def test_yolo_reader_accepts_any_label_file_name(tmp_path):
    stems = ["license_plate", "README_sign", "test", "classes"]
    files = {f"labels/{stem}.txt": "0 .5 .5 0.2 .2\n" for stem in [*stems, "licence_no_image"]}
    files |= {"labels/LICENSE.txt": "MIT", "labels/readme.txt": "Plates", "classes.txt": "plate"}
    data = read_dataset(
        write_files(tmp_path, files | {f"images/{stem}.png": None for stem in stems})
    )
    expected_ids = [*(f"{stem}.png" for stem in stems), "licence_no_image"]
    assert get_labels_by_id(data) == {image_id: {"plate"} for image_id in expected_ids}


def test_get_label_directory_handles_windows_path():
    images = PureWindowsPath(r"C:\images\set\images\train")
    assert get_label_directory(images) == PureWindowsPath(r"C:\images\set\labels\train")


def test_cvat_reader_treats_skeleton_as_one_label(tmp_path):
    xml = """<annotations><meta><task><labels>
        <label><name>person</name><type>skeleton</type></label>
        <label><name>nose</name><type>points</type><parent>person</parent></label>
        </labels></task></meta>
        <image name="a.jpg"><skeleton label="person"><points label="nose"/></skeleton></image>
        </annotations>"""
    data = read_dataset(write_files(tmp_path, {"annotations.xml": xml}))
    assert (data.labels, data.ground_truth.tolist()) == (("person",), [[1]])


def test_nuswide_reader_ignores_corrupt_value(tmp_path):
    label_file = "Groundtruth/TrainTestLabels/Labels_lake_Train.txt"
    files = {"ImageList/TrainImagelist.txt": "a.jpg\nb.jpg\nc.jpg", label_file: "1\n-1130179\n0"}
    assert read_dataset(write_files(tmp_path, files)).ground_truth.tolist() == [[1], [IGNORED], [0]]
    assert_rejected(write_files(tmp_path, {label_file: "17\n25\n0"}), "not 0 or 1")


def write_row_image(path, values, dtype=np.uint16):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.array([values], dtype=dtype)).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "black", "white"),
    [
        ("a.png", np.uint16, 0, 1023),
        ("a.png", np.uint16, 0, 4095),
        ("a.tif", np.uint16, 0, 16383),
        ("a.tif", np.int32, -1000, 70000),
        ("a.tif", np.float32, 0, 255),
    ],
)
def test_load_pixels_requires_undeclared_pixel_range(tmp_path, name, dtype, black, white):
    write_row_image(tmp_path / name, [black, white], dtype)
    with pytest.raises(PixelRangeError, match=f"{name}.*{white}.*`pixel_range`"):
        load_images(read_dataset(tmp_path), [0], (1, 2))
    data = read_dataset(tmp_path, pixel_range=f"{black},{white}")
    assert load_images(data, [0], (1, 2))[0][0, 0].tolist() == [0, 255]


def test_pixel_range_applies_per_source(tmp_path):
    paths = [write_row_image(tmp_path / name / "a.png", [819]) for name in ("ten", "twelve")]
    data = concatenate_datasets(
        [read_dataset(paths[0], pixel_range="0,1023"), read_dataset(paths[1], pixel_range="0,4095")]
    )
    assert [pixels[0, 0, 0] for pixels in load_images(data, [0, 1], (1, 1))] == [204, 51]
    assert_rejected(paths[0], "MIN,MAX", pixel_range="4095")


def test_load_pixels_scales_by_declared_depth(tmp_path):
    write_files(tmp_path, {"a.pgm": b"P5 1 1 4095\n" + (819).to_bytes(2, "big")})
    for pixel_range in (None, (0, 4095)):
        assert load_pixels(tmp_path / "a.pgm", (1, 1), pixel_range=pixel_range)[0, 0, 0] == 51


def test_load_pixels_rejects_twelve_bit_color(tmp_path):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    def write_color_png(value):
        header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
        pixels = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, value, value, value))
        content = b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, [header, pixels, b"IEND"]))
        return write_files(tmp_path, {"a.png": content}) / "a.png"

    assert load_pixels(write_color_png(200 * 257), (1, 1))[0, 0, 0] == 200
    with pytest.raises(PixelRangeError, match="16-bit color"):
        load_pixels(write_color_png(4095), (1, 1))


def test_import_preserves_warning_filters_and_pixel_limit():
    program = (
        "import warnings, numpy, PIL.Image\n"
        "before = list(warnings.filters), PIL.Image.MAX_IMAGE_PIXELS\n"
        "import mlat.data.images, mlat.data.loading\n"
        "assert before == (warnings.filters, PIL.Image.MAX_IMAGE_PIXELS)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def format_voc_annotation(name, database):
    source = f"<source><database>{database}</database></source>"
    return f"<annotation>{source}<object><name>{name}</name></object></annotation>"


def test_voc_reader_keeps_labels_and_splits_of_custom_voc2007(tmp_path):
    files = {
        "Annotations/a.xml": format_voc_annotation("cat", "Unknown"),
        "Annotations/b.xml": format_voc_annotation("dog", "Unknown"),
        "ImageSets/Main/train.txt": "a",
        "ImageSets/Main/val.txt": "b",
    }
    data = read_dataset(write_files(tmp_path / "VOC2007", files))
    assert data.labels == ("cat", "dog")
    assert get_ids_by_split(data) == {"train": {"a"}, "val": {"b"}}


def test_voc_reader_merges_spellings_of_label(tmp_path):
    names = {"a": "hot dog", "b": "Hot_Dog", "c": "hot dog"}
    files = {f"{stem}.xml": format_voc_annotation(name, "") for stem, name in names.items()}
    data = read_dataset(write_files(tmp_path, files))
    assert get_labels_by_id(data) == {stem: {"hot dog"} for stem in names}
    assert has_note(data, "'Hot_Dog'")


def test_yolo_reader_detects_boxes_after_background_images(tmp_path):
    files = {f"{number:02}.txt": "" for number in range(30)} | {"z.txt": "0 0.5 0.5 0.2 0.2\n"}
    images = {name.replace(".txt", ".png"): None for name in files}
    data = read_dataset(write_files(tmp_path, files | images))
    assert (data.layout, data.labels) == ("yolo", ("0",))
