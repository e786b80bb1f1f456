import csv
import io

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
from hypothesis import given, settings
from hypothesis import strategies as st

from mlat.data.formats import common
from mlat.data.label_matrix import IGNORED
from mlat.errors import MlatError

EXPECTED_LABELS = {"a.jpg": {"cat"}, "b.jpg": {"cat", "dog"}, "c.jpg": set(), "d.jpg": {"dog"}}

BINARY_TABLE = "file,cat,dog\na.jpg,1,0\nb.jpg,1,1\nc.jpg,0,0\nd.jpg,0,1\n"


def format_tag_table(cat_cell, cat_dog_cell, empty_cell, dog_cell, heading="labels"):
    rows = f"a.jpg,{cat_cell}\nb.jpg,{cat_dog_cell}\nc.jpg,{empty_cell}\nd.jpg,{dog_cell}\n"
    return f"file,{heading}\n{rows}"


def add_column(heading, *cells, prepend=False):
    pairs = zip(BINARY_TABLE.splitlines(), [heading, *cells], strict=True)
    return "".join(f"{cell},{line}\n" if prepend else f"{line},{cell}\n" for line, cell in pairs)


EQUIVALENT_TABLES = {
    "clean": BINARY_TABLE,
    "semicolons": BINARY_TABLE.replace(",", ";"),
    "tabs": BINARY_TABLE.replace(",", "\t"),
    "bom and crlf": "\ufeff" + BINARY_TABLE.replace("\n", "\r\n"),
    "cr": BINARY_TABLE.replace("\n", "\r"),
    "sep line": "sep=;\n" + BINARY_TABLE.replace(",", ";"),
    "title": "My pets\n\n" + BINARY_TABLE,
    "padded title": "My pets,,\nExported,2024-05-01,\n,,\n" + BINARY_TABLE,
    "title with commas": "Pets, farm, version 2\n" + BINARY_TABLE.replace(",", ";"),
    "empty rows": BINARY_TABLE.replace("\n", "\n\n,,\n"),
    "spaces": BINARY_TABLE.replace(",", " , ").replace("\n", " \n"),
    "true and false": BINARY_TABLE.replace("1", "TRUE").replace("0", "False"),
    "floats": BINARY_TABLE.replace("0", "0.0").replace("1", "1.0"),
    "decimal commas": BINARY_TABLE.replace(",", ";").replace("0", "0,0").replace("1", "1,0"),
    "minus one": BINARY_TABLE.replace("0", "-1"),
    "x marks": BINARY_TABLE.replace("1", "x").replace("0", ""),
    "empty columns": BINARY_TABLE.replace("\n", ",,\n"),
    "empty first column": add_column("", "", "", "", "", prepend=True),
    "combined variants": "\ufeffPets;;\r\n;;\r\n"
    + BINARY_TABLE.replace(",", "; ").replace("1", "TRUE"),
    "pandas index": add_column("", 0, 1, 2, 3, prepend=True),
    "unnamed index": add_column("Unnamed: 0", 0, 1, 2, 3, prepend=True),
    "names as index": BINARY_TABLE.removeprefix("file"),
    "text column": add_column("notes", "blurry", "", "", '"two\nlines"'),
    "blank text column": add_column("notes", "", "", "", ""),
    "folds": add_column("fold", 0, 1, 1, 0),
    "binary and list columns": add_column("labels", "cat", "cat dog", "", "dog"),
    "concatenated files": BINARY_TABLE + BINARY_TABLE,
    "footer": BINARY_TABLE + "Total,2,2\nMade with a spreadsheet\n",
    "backslashes": BINARY_TABLE.replace("a.jpg", ".\\a.jpg"),
    "commas in a cell": format_tag_table("cat", '"cat,dog"', "", "dog"),
    "title above lists": "Pets, version 2\n" + format_tag_table("cat", '"cat, dog"', "", "dog"),
    "commas and semicolons": format_tag_table("cat", "cat+dog", "", "dog")
    .replace(",", ";")
    .replace("+", ","),
    "semicolons in a cell": format_tag_table("cat", "cat; dog;", "", "dog"),
    "pipes": format_tag_table("cat", "cat|dog", "NaN", "dog", "Finding Labels"),
    "spaces in a cell": format_tag_table("cat", "cat dog", "", "dog", "tags"),
    "python lists": format_tag_table("['cat']", "\"['cat', 'dog']\"", "[]", "['dog']", "animals"),
    "numpy lists": format_tag_table("['cat']", "['cat' 'dog']", "[]", "['dog']"),
    "json lists": format_tag_table('"[""cat""]"', '"[""cat"",""d\\u006fg""]"', "[]", '"[""dog""]"'),
    "unquoted lists": format_tag_table("[cat]", '"[cat, dog]"', "[]", "[dog]"),
    "no header": format_tag_table("cat", "cat|dog", "", "dog").partition("\n")[2],
    "one row per box": "filename,width,class,xmin\n"
    "a.jpg,9,cat,0\nb.jpg,9,cat,1\nb.jpg,9,dog,0\nc.jpg,9,,\nd.jpg,9,dog,1\n",
}


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_csv_reader_reads_dialect_variants_identically(write_table, text):
    data, reference = (
        read_dataset(write_table(text)),
        read_dataset(write_table(BINARY_TABLE, "clean.csv")),
    )
    assert data.labels == ("cat", "dog")
    assert get_labels_by_id(data) == EXPECTED_LABELS
    assert IGNORED not in data.ground_truth
    assert get_ids_by_split(data) == get_ids_by_split(reference)


INVALID_TABLES = {
    "invalid value": (
        BINARY_TABLE.replace("c.jpg,0", "c.jpg,2"),
        "line 4",
        "'cat'",
        "skip_columns",
    ),
    "truncated row": (BINARY_TABLE[:-3], "line 5", "2 cells"),
    "unquoted list": (format_tag_table("cat", "cat,dog", "", "dog"), "line 3", "Quote"),
    "unclosed quote": (format_tag_table('"cat', "cat|dog", "", "dog"), "line 2", "quote"),
    "conflict": (BINARY_TABLE + "a.jpg,0,1\n", "lines 2 and 6", "a.jpg"),
    "three values": (BINARY_TABLE.replace("c.jpg,0", "c.jpg,-1"), "unknown_value"),
    "two separators": (format_tag_table("cat", "cat|dog;cow", "", "dog"), "label_separator"),
    "name or list": (format_tag_table("cat", "hot dog", "", "dog"), "'hot dog'", "label_separator"),
    "two lists": ("file,animal,place\na.jpg,cat,park\n", "'animal'", "label_columns"),
    "flags or list": ("file,tags,blurry\na.jpg,cat,1\n", "'blurry'", "label_columns"),
    "scores": ("file,cat\na.jpg,0.3\nb.jpg,0.9\n", "label_columns"),
    "two image columns": ("image,mask,cat\na.jpg,m.png,1\n", "image_column"),
    "duplicate heading": (BINARY_TABLE.replace("dog", "cat"), "'cat' twice"),
    "blank image name": (BINARY_TABLE.replace("b.jpg", ""), "line 3", "blank"),
    "unknown split": (add_column("split", "train", "test", "extra", "val"), "line 4", "'extra'"),
    "control character": (format_tag_table("cat\x1b", "cat|dog", "", "dog"), "can't be printed"),
    "utf-16": (BINARY_TABLE.encode("utf-16"), "not UTF-8"),
    "windows code page": (BINARY_TABLE.replace("dog", "собака").encode("cp1251"), "not UTF-8"),
    "header only": ("file,cat\n", "no rows"),
    "empty": ("", "empty"),
}


@pytest.mark.parametrize("case", INVALID_TABLES.values(), ids=INVALID_TABLES)
def test_csv_reader_reports_ambiguous_or_malformed_file(write_table, case):
    assert_rejected(write_table(case[0]), *case[1:])


def test_csv_options_resolve_ambiguity(write_table):
    names = write_table(format_tag_table("cat", "hot dog", "", "dog"))
    assert get_labels_by_id(read_dataset(names, label_separator="none"))["b.jpg"] == {"hot dog"}
    assert get_labels_by_id(read_dataset(names, label_separator="space"))["b.jpg"] == {"hot", "dog"}

    mixed_path = write_table("image,mask,tags,blurry\na.jpg,m.png,cat,1\n")
    assert get_labels_by_id(
        read_dataset(mixed_path, image_column="mask", label_columns=("tags",))
    ) == {"m.png": {"cat"}}
    assert read_dataset(mixed_path, image_column="image", skip_columns=("tags",)).labels == (
        "blurry",
    )
    assert_rejected(mixed_path, "Did you mean 'tags'", label_columns=("tagz",))

    ternary_path = write_table("file,a,b,c\nx.jpg,-1,0,1\n")
    assert read_dataset(ternary_path, unknown_value="-1").ground_truth.tolist() == [[IGNORED, 0, 1]]
    assert read_dataset(ternary_path, unknown_value="0").ground_truth.tolist() == [[0, IGNORED, 1]]


def test_csv_reader_notes_skipped_and_ambiguous_content(write_table):
    assert has_note(
        read_dataset(write_table(add_column("age", 31, 45, 7, 1))), "not labels", "'age'"
    )
    assert has_note(read_dataset(write_table("My pets\n" + BINARY_TABLE)), "'My pets'")
    assert has_note(
        read_dataset(write_table(format_tag_table("Cat", "cat|dog", "", "dog"))), "'Cat' as 'cat'"
    )
    blank_data = read_dataset(
        write_table(BINARY_TABLE.replace("c.jpg,0", "c.jpg,")), blank_cells="unknown"
    )
    assert blank_data.ground_truth[2].tolist() == [IGNORED, 0]
    assert has_note(blank_data, "1 blank")


def test_csv_reader_detects_label_beyond_sample(write_table):
    rows = "".join(f"{number}.jpg,0,\n" for number in range(600))
    data = read_dataset(write_table(f"file,cat,yak\n{rows}z.jpg,0,1\n"), blank_cells="absent")
    assert get_labels_by_id(data)["z.jpg"] == {"yak"}


@pytest.mark.parametrize(
    "text",
    [
        add_column("split", "train", "Validation", "test", "train"),
        add_column("Usage", "Training", "valid", "TEST", "train", prepend=True),
    ],
)
def test_csv_reader_reads_split_column(write_table, text):
    data = read_dataset(write_table(text))
    assert get_labels_by_id(data) == EXPECTED_LABELS
    assert get_ids_by_split(data) == {
        "train": {"a.jpg", "d.jpg"},
        "val": {"b.jpg"},
        "test": {"c.jpg"},
    }


def test_csv_reader_reads_fastai_validation_flag(write_table):
    data = read_dataset(
        write_table("fname,labels,is_valid\na.jpg,train,False\nb.jpg,car train,True\nc.jpg,car,0")
    )
    assert get_ids_by_split(data) == {"train": {"a.jpg", "c.jpg"}, "val": {"b.jpg"}}
    assert data.labels == ("car", "train")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "a.jpg 1 0\nb.jpg 1 1\n\nc.jpg  0 0 \nd.jpg 0 1"),
        ("l.txt", "4\ra.jpg 1 0\rb.jpg 1 1\rc.jpg 0 0\rd.jpg 0 1"),
        ("l.txt", "a.jpg\t1\t0\nb.jpg\t1\t1\nc.jpg\t0\t0\nd.jpg\t0\t1"),
        ("l.csv", BINARY_TABLE.partition("\n")[2]),
        ("l.csv", format_tag_table('"[1, 0]"', '"[1, 1]"', '"[0, 0]"', '"[0, 1]"')),
        ("l.csv", format_tag_table("0", "1 0", "", "1", "Target")),
    ],
)
def test_label_names_option_names_positional_labels(write_table, name, text):
    path = write_table(text, name)
    assert read_dataset(path).labels == ("0", "1")
    assert (
        get_labels_by_id(
            read_dataset(path, label_names=str(write_table("cat\r\ndog\r\n", "names")))
        )
        == EXPECTED_LABELS
    )
    assert_rejected(path, "label_names", label_names=str(write_table("cat", "names")))


def test_list_reader_accepts_header_and_spaces_in_paths(write_table):
    data = read_dataset(
        write_table("2\ncat dog\nmy pets/a 1.jpg  1 -1\nb.jpg -1  1\n", "attributes.txt")
    )
    assert get_labels_by_id(data) == {"my pets/a 1.jpg": {"cat"}, "b.jpg": {"dog"}}
    assert_rejected(write_table("a.jpg 1 0\nb.jpg 1 0 1\n", "l.txt"), "line 2")
    assert_rejected(write_table("a.jpg 1 0\nb.jpg 1\n", "l.txt"), "line 2")


@pytest.mark.parametrize("label_format", ["flags", "lists"])
def test_open_data_preserves_special_characters(tmp_path, label_format):
    names = ["=sum", "[brackets]", "hot dog", "кошка"]
    rows = [["file", *names] if label_format == "flags" else ["file", "labels"]]
    for name in names:
        cells = [int(name == label) for label in names] if label_format == "flags" else [name]
        rows.append([f"{name}.jpg", *cells])
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    data = read_dataset(
        write_files(tmp_path, {"l.csv": text.getvalue(), **{f"{n}.jpg": None for n in names}})
    )
    assert get_labels_by_id(data) == {f"{name}.jpg": {name} for name in names}
    assert get_image_paths(data, tmp_path) == {image_id: image_id for image_id in data.ids}


def test_open_data_enforces_size_limits(write_table, monkeypatch):
    monkeypatch.setattr(common, "MAX_LABELS", 1)
    assert_rejected(write_table(BINARY_TABLE), "2 labels", "limit is 1")
    assert_rejected(write_table(format_tag_table("cat", "cat|dog", "", "dog")), "2 labels")
    monkeypatch.setattr(common, "MAX_ROWS", 3)
    assert_rejected(write_table(BINARY_TABLE), "4 rows")


TEXT_FRAGMENTS = [
    *",,,;\t|\n\n\n\" 01[]'#",
    "a.jpg",
    "b",
    "file",
    "labels",
    "split",
    "train",
    "-1",
    "\r",
]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=30).map("".join),
    st.sampled_from(["csv", "list"]),
)
def test_open_data_raises_only_mlat_error_on_arbitrary_text(tmp_path_factory, text, layout):
    path = write_files(tmp_path_factory.getbasetemp() / "any", {"l.txt": text}) / "l.txt"
    try:
        data = read_dataset(path, layout=layout)
    except MlatError:
        return
    assert data.ground_truth.shape == (len(set(data.ids)), len(data.labels))
