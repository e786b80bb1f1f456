"""Tables that are easy to read as other labels or splits than their authors meant."""

import pytest
from data_support import (
    assert_rejected,
    get_ids_by_split,
    get_labels_by_id,
    has_note,
    read_dataset,
    write_files,
)

from mlat.data.label_matrix import IGNORED

EXPECTED_LABELS = {"a.jpg": {"cat"}, "b.jpg": {"cat", "dog"}, "c.jpg": set(), "d.jpg": {"dog"}}


def format_table(header, *rows):
    lines = [f"{name}.jpg,{row}" for name, row in zip("abcd", rows, strict=False)]
    return "\n".join([f"file,{header}", *lines]) + "\n"


def format_flags(present, absent):
    table = format_table("cat,dog", "1,0", "1,1", "0,0", "0,1")
    return table.translate({ord("1"): present, ord("0"): absent})


EQUIVALENT_TABLES = {
    "x and dash": format_flags("x", "-"),
    "accounting format": format_flags(" 1.00 ", " -   "),
    "plus and minus": format_flags("+", "\N{EN DASH}"),
    "heavy marks": format_flags("\N{HEAVY CHECK MARK}\ufe0f", ""),
    "x and 1 with blanks": format_table("cat,dog", "x,", "1,X", ",", ",1"),
    "letter case": format_table("labels", "cat", "Cat|dog", "", "DOG"),
    "period and width": format_table("labels", "cat", "\uff43at|dog.", "", "dog"),
    "full-width comma": format_table("labels", "cat", "cat\N{FULLWIDTH COMMA}dog", "", "dog"),
    "numpy 2 strings": format_table(
        "labels", "[np.str_('cat')]", "\"[np.str_('cat'), np.str_('dog')]\"", "[]", "['dog']"
    ),
    "numbered columns": format_table("Label 1,Label 2", "cat,", "dog,cat", ",", "dog,"),
    "NA padding": format_table("tag1,tag2,tag3", "cat,NA,NA", "dog,cat,NA", "NA,NA,NA", "dog,-,NA"),
    "repeated heading": format_table("tag,tag", "cat,", "dog,cat", ",", ",dog"),
    "second label": format_table("label,label2,label3", "cat,,", "dog,cat,", ",,", "dog,,"),
}


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_csv_reader_reads_notation_variants_identically(write_table, text):
    data = read_dataset(write_table(text))
    assert get_labels_by_id(data) == EXPECTED_LABELS
    assert IGNORED not in data.ground_truth


AMBIGUOUS_TABLES = {
    "check and x": (format_flags("\N{CHECK MARK}", "x"), "x could mean"),
    "x among digits": (format_table("cat,dog", "1,0", "x,1"), "x could mean"),
    "slash": (format_table("labels", "cat", "cat/dog", "", "dog"), "'cat/dog'", "label_separator"),
    "plus": (format_table("labels", "cat", "cat + dog", "", "dog"), "'cat + dog'"),
    "stray comma": (format_table("labels", "cat", "cat dog", '"dog, cat"', "dog"), "'dog, cat'"),
    "blank vector": (format_table("labels", "1 0 0", "", "0 1 1"), "blank_cells"),
    "ternary vector": (format_table("labels", "1 0 0", "0 -1 1"), "unknown_value"),
}


@pytest.mark.parametrize("case", AMBIGUOUS_TABLES.values(), ids=AMBIGUOUS_TABLES)
def test_csv_reader_rejects_ambiguous_notation(write_table, case):
    assert_rejected(write_table(case[0]), *case[1:])


def test_csv_reader_treats_dash_beside_zero_as_unknown(write_table):
    data = read_dataset(write_table(format_table("cat,dog", "1,0", "-,1")))
    assert data.ground_truth.tolist() == [[1, 0], [IGNORED, 1]]


@pytest.mark.parametrize(
    "cells",
    [
        ('"[True, False, False]"', '"[False, True, True]"'),
        ("[ True False False]", "[False  True  True]"),
        ('"1.0,0.0,0.0"', '"0.0,1.0,1.0"'),
        ("1.0 0.0 0.0", "0.0 1.0 1.0"),
        ('"[np.int64(1), np.int64(0), np.int64(0)]"', '"[np.False_, np.True_, np.True_]"'),
        ("1 -1 -1", "-1 1 1"),
        ('"tensor([1., 0., 0.])"', '"tensor([0., 1., 1.])"'),
    ],
)
def test_csv_reader_reads_binary_vectors(write_table, cells):
    data = read_dataset(write_table(format_table("target", *cells)))
    assert data.ground_truth.tolist() == [[1, 0, 0], [0, 1, 1]]


def test_csv_reader_keeps_spellings_that_label_names_distinguishes(write_table, tmp_path):
    path = write_table(format_table("labels", "Co", "CO|lead", "Lead"))
    names = write_files(tmp_path, {"names": "CO\nCo\nlead"}) / "names"
    data = read_dataset(path, label_names=str(names))
    assert data.ground_truth.tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 1]]


def test_csv_reader_keeps_sign_of_numbers_in_names(write_table):
    path = write_table(format_table("labels", "angle_-30", "angle_30|angle -30", "angle-30"))
    assert read_dataset(path).ground_truth.tolist() == [[1, 0], [1, 1], [0, 1]]


@pytest.mark.parametrize(("header", "separator"), [("labels", "|"), ("label1,label2", ",")])
def test_csv_reader_reads_names_whose_words_recombine(write_table, header, separator):
    names = [f"{side} {part}" for side in ("left", "right") for part in ("arm", "eye", "leg")]
    cells = [f"left arm{separator}right leg", *names]
    rows = "".join(f"{index}.jpg,{cell}\n" for index, cell in enumerate(cells))
    data = read_dataset(write_table(f"file,{header}\n{rows}"))
    assert list(data.labels) == names
    assert get_labels_by_id(data)["0.jpg"] == {"left arm", "right leg"}


def test_csv_reader_keeps_case_of_single_letters(write_table):
    assert read_dataset(write_table(format_table("labels", "a", "A|:d", ":D"))).labels == (
        *(":D", ":d", "A", "a"),
    )


def test_csv_reader_reads_class_numbers_saved_as_floats(write_table):
    assert read_dataset(write_table(format_table("class", "10.0", "2.0", ""))).labels == ("2", "10")


def test_csv_reader_finds_labels_after_unlabeled_rows(write_table):
    rows = "".join(f"{number}.jpg,\n" for number in range(600))
    data = read_dataset(write_table(f"file,labels\n{rows}z.jpg,cat|dog\n"))
    assert get_labels_by_id(data)["z.jpg"] == {"cat", "dog"}


def test_csv_reader_does_not_take_label_as_image_column(write_table):
    data = read_dataset(write_table("id,path,photo\nab,1,0\ncd,0,1\n"))
    assert get_labels_by_id(data) == {"ab": {"path"}, "cd": {"photo"}}


@pytest.mark.parametrize(
    ("heading", "expected_split"), [("is_training", "train"), ("is_validation", "val")]
)
def test_csv_reader_does_not_take_split_flag_as_label(write_table, heading, expected_split):
    data = read_dataset(write_table(format_table(f"cat,{heading}", "1,1", "0,0")))
    assert data.labels == ("cat",)
    assert get_ids_by_split(data)[expected_split] == {"a.jpg"}


def test_open_data_skips_split_table_without_shared_labels(tmp_path):
    files = {
        "train.csv": format_table("cat,dog,site", "1,0,torso", "0,1,head"),
        "test.csv": "file,site\ny.jpg,torso\nz.jpg,head\n",
    }
    data = read_dataset(write_files(tmp_path, files))
    assert get_labels_by_id(data) == {"a.jpg": {"cat"}, "b.jpg": {"dog"}}
    assert has_note(data, "Not read as labels", "test.csv")


def test_open_data_reports_label_without_column_in_one_split(tmp_path):
    files = {"train.csv": format_table("cat,dog", "1,0"), "test.csv": "file,cat\nz.jpg,1\n"}
    data = read_dataset(write_files(tmp_path, files))
    assert data.ground_truth.tolist() == [[1, 0], [1, 0]]
    assert has_note(data, "test lacks dog", "absent")


def test_open_data_sorts_class_numbers_across_splits(tmp_path):
    files = {"train.csv": format_table("class", "2", "10"), "test.csv": "file,class\nz.jpg,3\n"}
    assert read_dataset(write_files(tmp_path, files)).labels == ("2", "3", "10")


def test_split_files_accept_extra_columns(write_table, tmp_path):
    write_files(
        tmp_path,
        {"val.csv": "patient,file\nAna,c.jpg\n", "test.txt": "d.jpg 17\n", "test_log.txt": "a b"},
    )
    assert get_ids_by_split(read_dataset(write_table(format_flags("1", "0")))) == {
        "train": {"a.jpg", "b.jpg"},
        "val": {"c.jpg"},
        "test": {"d.jpg"},
    }
