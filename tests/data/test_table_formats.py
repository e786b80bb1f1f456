"""JSON records, Label Studio, workbooks, gzip and tag files."""

import csv
import gzip
import io
import json

import openpyxl
import pytest
from data_support import (
    assert_rejected,
    get_ids_by_split,
    get_image_paths,
    get_labels_by_id,
    has_note,
    read_dataset,
    write_files,
)

from mlat.data.label_matrix import IGNORED

EXPECTED_LABELS = {"a.jpg": {"sea gull"}, "b.jpg": {"sea gull", "red boat"}, "c.jpg": set()}

ROWS = [["file", "sea gull", "red boat"], ["a.jpg", 1, 0], ["b.jpg", 1, 1], ["c.jpg", 0, 0]]


def format_csv(rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    "create_fields",
    [
        lambda labels: {"labels": labels},
        lambda labels: {"text": ", ".join(labels)},
        lambda labels: {name: name in labels for name in ("sea gull", "red boat")},
        lambda labels: {"objects": {"bbox": [[0, 0, 1, 1]] * len(labels), "categories": labels}},
        lambda labels: {"objects": [{"area": 2.5, "label": label} for label in labels]},
    ],
)
def test_metadata_reader_reads_json_lines(tmp_path, create_fields):
    records = [
        {"file_name": name, **create_fields(sorted(labels))}
        for name, labels in EXPECTED_LABELS.items()
    ]
    files = {
        "val/metadata.jsonl": format_json_lines(records[:2]),
        "test/metadata.jsonl": format_json_lines(
            [*records[2:], {**records[1], "file_name": "d.jpg"}]
        ),
    }
    data = read_dataset(write_files(tmp_path, {**files, "val/a.jpg": None}))
    assert get_labels_by_id(data) == {**EXPECTED_LABELS, "d.jpg": EXPECTED_LABELS["b.jpg"]}
    assert get_ids_by_split(data) == {"val": {"a.jpg", "b.jpg"}, "test": {"c.jpg", "d.jpg"}}
    assert get_image_paths(data, tmp_path)["a.jpg"] == "val/a.jpg"


def test_metadata_reader_keeps_equal_names_in_different_splits(tmp_path):
    for split, label in [("val", "cat"), ("test", "dog")]:
        files = {"metadata.csv": f"file_name,label\n0.jpg,{label}\n", "0.jpg": None}
        write_files(tmp_path / split, files)
    assert get_labels_by_id(read_dataset(tmp_path)) == {"val/0.jpg": {"cat"}, "test/0.jpg": {"dog"}}


def test_json_lines_error_names_the_line(tmp_path):
    write_files(tmp_path, {"metadata.jsonl": '{"file_name": "a.jpg"}\n\n{"file_name": \n'})
    assert_rejected(tmp_path, "not valid JSON", "line 3")


def get_upload_path(name):
    return f"/data/upload/7/0123abcd-{name}"


def create_label_studio_export(export_format):
    """Return a file name and an export of EXPECTED_LABELS and one task without an annotation."""
    rows, tasks = [], []
    for number, (name, labels) in enumerate(EXPECTED_LABELS.items(), 1):
        value = {"choices": sorted(labels)}
        cell = value if len(labels) > 1 else "".join(labels)
        rows.append({"annotation_id": number, "annotator": 1, "scene": cell, "lead_time": 1.5})
        results = [{"from_name": "scene", "type": "choices", "value": value}] if labels else []
        tasks.append(
            {"annotations": [{"result": results}], "data": {"image": get_upload_path(name)}}
        )
    rows.append(dict.fromkeys(rows[0], ""))
    skipped = {"result": [], "was_cancelled": True}
    tasks.append({"annotations": [skipped], "data": {"image": get_upload_path("d.jpg")}})
    rows = [{**row, **task["data"]} for row, task in zip(rows, tasks, strict=True)]
    if export_format == "csv":
        cells = [
            [json.dumps(cell) if isinstance(cell, dict) else cell for cell in row.values()]
            for row in rows
        ]
        return "project.csv", format_csv([list(rows[0]), *cells])
    return "project.json", json.dumps(tasks if export_format == "json" else rows)


@pytest.mark.parametrize("export_format", ["csv", "json", "json-min"])
def test_label_studio_exports_produce_same_dataset(tmp_path, export_format):
    name, text = create_label_studio_export(export_format)
    write_files(tmp_path, {name: text, "media/0123abcd-a.jpg": None, "originals/b.jpg": None})
    for path in (tmp_path, tmp_path / name):
        data = read_dataset(path)
        assert list(get_labels_by_id(data).values()) == list(EXPECTED_LABELS.values())
        assert has_note(data, "1 row(s)", "no annotation")
        paths = list(get_image_paths(data, tmp_path).values())
        assert paths == ["media/0123abcd-a.jpg", "originals/b.jpg", None]


def test_label_studio_reads_regions_taxonomies_and_local_files(tmp_path):
    rows = [
        ["annotation_id", "annotator", "image", "label"],
        [1, 1, "/data/local-files/?d=x/a%20b.jpg", '[{"x": 1, "rectanglelabels": ["cat"]}]'],
        [2, 1, "/data/local-files/?d=x/c.jpg", '[{"taxonomy": [["animal", "dog"]]}]'],
    ]
    data = read_dataset(write_files(tmp_path, {"a.csv": format_csv(rows)}))
    assert get_labels_by_id(data) == {"x/a b.jpg": {"cat"}, "x/c.jpg": {"dog"}}


def test_workbook_finds_the_table_below_a_title(tmp_path):
    rows = [["Harbour photos"], [], *([None, *row] for row in ROWS)]
    data = read_dataset(write_workbook(tmp_path / "a.xlsx", About=[["Read me"]], Labels=rows))
    assert get_labels_by_id(data) == EXPECTED_LABELS
    assert has_note(data, "'About'", "not read")


def test_workbook_reads_error_cell_as_unknown(tmp_path):
    rows = [["id", "image", "cat", "dog"], [1, 1001, True, "#N/A"], [2, 1002, False, 1.0]]
    data = read_dataset(write_workbook(tmp_path / "a.xlsx", Labels=rows))
    assert (data.ids, data.ground_truth.tolist()) == (["1001", "1002"], [[1, IGNORED], [0, 1]])


def test_workbook_sheets_are_splits_or_need_selection(tmp_path):
    first, second = ROWS[:3], [ROWS[0], ROWS[3]]
    data = read_dataset(write_workbook(tmp_path / "a.xlsx", Validation=first, Test=second))
    assert get_ids_by_split(data) == {"val": {"a.jpg", "b.jpg"}, "test": {"c.jpg"}}
    path = write_workbook(tmp_path / "b.xlsx", Old=first, New=second)
    assert_rejected(path, "'Old', 'New'", "`sheet`")
    assert read_dataset(path, sheet="New").ids == ["c.jpg"]


def test_secondary_format_does_not_hide_deeper_annotations(tmp_path):
    write_workbook(tmp_path / "notes.xlsx", Notes=[["file", "checked"], ["z.jpg", 1]])
    write_files(tmp_path, {"annotations/labels.csv": format_csv(ROWS)})
    assert get_labels_by_id(read_dataset(tmp_path)) == EXPECTED_LABELS


def test_gzip_table_equals_plain_table(tmp_path):
    content = gzip.compress(format_csv(ROWS).encode())
    data = read_dataset(write_files(tmp_path, {"test.csv.gz": content}))
    assert get_labels_by_id(data) == EXPECTED_LABELS and list(data.splits) == ["test"]
    assert_rejected(write_files(tmp_path, {"test.csv.gz": content[:-9]}), "not a valid gzip")


def test_tag_files_pair_with_images(tmp_path):
    write_files(tmp_path, ["val/x/a.jpg", "val/y/b.png", "test/c.jpg", "test/untagged.jpg"])
    texts = {
        "val/x/a.txt": "long hair, ;)\n",
        "val/y/b.png.txt": "long\xa0hair\r\nhat",
        "test/c.TXT": "",
    }
    data = read_dataset(write_files(tmp_path, {**texts, "README.txt": "Not, tags"}))
    assert get_labels_by_id(data) == {
        "val/x/a.jpg": {"long hair", ";)"},
        "val/y/b.png": {"long hair", "hat"},
        "test/c.jpg": set(),
    }
    assert get_ids_by_split(data)["test"] == {"test/c.jpg"}
    assert has_note(data, "untagged.jpg", "no text file")
