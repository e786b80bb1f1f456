import tracemalloc

import numpy as np
import pytest
from data_support import read_dataset, write_files
from hypothesis import given
from hypothesis import strategies as st

from mlat.data.concatenation import concatenate_datasets
from mlat.data.fingerprints import compute_data_fingerprint
from mlat.data.label_matrix import ABSENT, IGNORED, PRESENT, LabelMatrix
from mlat.data.loading import align_ground_truth
from mlat.data.statistics import compute_statistics


def create_random_matrix(rng, row_count):
    """Return a matrix of 4 labels and its dense equivalent."""
    default = rng.choice([ABSENT, IGNORED])
    rows, columns = np.nonzero(rng.random((row_count, 4)) < 0.4)
    values = rng.integers(-1, 2, len(rows))
    dense = np.full((row_count, 4), default, dtype=np.int8)
    dense[rows, columns] = values
    return LabelMatrix.from_entries(dense.shape, rows, columns, values, default), dense


@given(st.integers(0, 9999))
def test_label_matrix_matches_dense_arrays(seed):
    rng = np.random.default_rng(seed)
    matrices, arrays = zip(*(create_random_matrix(rng, n) for n in (3, 1, 4)), strict=True)
    matrix, dense = LabelMatrix.concatenate_rows(matrices), np.concatenate(arrays)
    rows = rng.integers(0, 8, 10)
    assert np.array_equal(matrix[rows], dense[rows])
    assert np.array_equal(matrix[5], dense[5])
    for value in (ABSENT, PRESENT, IGNORED):
        assert np.array_equal(matrix.count_by_label(value), (dense == value).sum(0))
    assert matrix.count_unlabelled_rows() == (dense.max(1) < PRESENT).sum()

    expected = np.column_stack([dense[:, 3], np.full(8, IGNORED), dense[:, 0]])
    assert np.array_equal(matrix.select_columns([3, None, 0], IGNORED)[rows], expected[rows])

    targets = rng.permutation([0, 0, 0, 1, 1, 2, 2, 3])
    expected = [dense[targets == target].max(0) for target in range(4)]
    assert np.array_equal(matrix.merge_rows(targets).to_dense(), expected)


@pytest.mark.parametrize("changed_cells", [[[1, 0], [0, 0]], [[1, 0], [0, -1]], [[0, 1], [0, 1]]])
def test_digest_changes_with_any_cell(changed_cells):
    def compute_digest(cells):
        return LabelMatrix.from_dense(np.array(cells, dtype=np.int8)).compute_digest()

    assert compute_digest(changed_cells) != compute_digest([[1, 0], [0, 1]])


def test_csv_reader_stores_tags_sparsely(tmp_path):
    count = 4000
    lines = "".join(f"{row}.jpg,t{row}|t{(row + 1) % count}\n" for row in range(count))
    write_files(
        tmp_path, {"tags.csv": "file,labels\n" + lines, "extra.csv": "file,labels\nx.jpg,t0\n"}
    )
    tracemalloc.start()
    try:
        data = concatenate_datasets(
            [read_dataset(tmp_path / "tags.csv"), read_dataset(tmp_path / "extra.csv")]
        )
        summary = compute_statistics(data)
        ground_truth, _ = align_ground_truth(data, data.labels[::-1])
        compute_data_fingerprint(data, ["train"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (summary["counts"]["t0"], summary["counts"]["t7"]) == (3, 2)
    assert {data.labels[::-1][column] for column in np.flatnonzero(ground_truth[7])} == {"t7", "t8"}
    assert peak_bytes < count * count / 2
