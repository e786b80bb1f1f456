"""Text files with an image path and binary values on every line, such as CelebA's attributes."""

import re
from pathlib import Path

from mlat.data.dataset import MultiLabelDataset, NoLabelsError
from mlat.data.formats.binary_values import (
    BinaryValueParser,
    InvalidBinaryValueError,
    decode_binary_values,
)
from mlat.data.formats.common import check_size, format_count_note
from mlat.data.formats.filesystem import find_files, is_image, read_file_head, read_text
from mlat.data.formats.image_resolver import normalize_path
from mlat.data.formats.label_names import check_distinct_labels
from mlat.data.formats.rows import ImageRows
from mlat.data.source import DataSource
from mlat.data.splits import infer_split_from_path
from mlat.errors import MlatError

NAME_THEN_FLAGS = re.compile(rb"(^|\r)[^,;\t\r\n]*[^\s\d.,;-]\d*( +-?[01](\.0*)?){2}(\s|$)", re.M)


def find_annotations(path: Path) -> list[Path]:
    """Return the image list files at `path`."""
    files = find_files(path, ".txt", ".lst", ".list")
    return [file for file in files if NAME_THEN_FLAGS.search(read_file_head(file)[:4096])]


def _count_binary_values(line: str) -> int:
    """Count the values after the path, which may contain spaces. Return 0 for a title or header."""
    words = line.split()
    name_end_index = next((index for index, word in enumerate(words) if is_image(word)), None)
    if name_end_index is not None:
        return len(words) - name_end_index - 1
    return len(words) - 1 if all(re.fullmatch(r"-?[01](\.0*)?", word) for word in words[1:]) else 0


def read_dataset(path: Path, source: DataSource) -> MultiLabelDataset:
    """Read the image list `path`, with label names from its header if it has one."""
    text = read_text(path)
    check_size(path, text.count("\n"), 0)
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    start = next(
        (index for index, (_, line) in enumerate(lines) if _count_binary_values(line)), None
    )
    if start is None:
        raise NoLabelsError(f"{path} has no line with a path and then 0/1 values.")
    count = _count_binary_values(lines[start][1])
    check_size(path, len(lines), count)

    rows, parser, encoded_rows, split = (
        ImageRows(path),
        BinaryValueParser(),
        [],
        infer_split_from_path(path),
    )
    for number, line in lines[start:]:
        name, *cells = line.rsplit(maxsplit=count)
        if len(cells) != count or (" " in name.strip() and not is_image(name)):
            raise MlatError(f"{path}, line {number}: not a path and {count} values. Fix it.")
        try:
            encoded_rows.append(parser.parse_row(cells))
        except InvalidBinaryValueError as error:
            raise MlatError(
                f"{path}, line {number}: {error.cell[:40]!r} is not 0 or 1, or a value is missing."
            ) from None
        rows.add_row(number, normalize_path(name), split)
    ground_truth, notes = decode_binary_values(
        path, encoded_rows, source.unknown_value, source.blank_cells
    )

    titles = [line for _, line in lines[:start]]
    if titles and len(titles[-1].split()) in (count, count + 1) and not source.label_names:
        labels = titles.pop().split()[-count:]
        check_distinct_labels(path, labels)
    else:
        labels, naming_notes = rows.get_positional_labels(source, count)
        notes += naming_notes
    notes += format_count_note(
        [repr(line[:40]) for line in titles], f"line(s) of {path.name} name no image"
    )
    return rows.to_dataset(source, labels, ground_truth, notes)
