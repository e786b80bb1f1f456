import io
import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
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
from PIL import Image

from mlat.data.dataset import UnreadableImageError
from mlat.data.fingerprints import compute_data_fingerprint, hash_data_metadata
from mlat.data.formats import parquet_images
from mlat.data.images import load_images

CLASS_NAMES = ["tench, Tinca tinca", "cat", "unused"]

CLASS_LABEL = {"_type": "ClassLabel", "names": CLASS_NAMES}


def encode_image(grey_level):
    buffer = io.BytesIO()
    Image.new("L", (4, 4), grey_level).save(buffer, "PNG")
    return buffer.getvalue()


def create_images(grey_levels, paths=None):
    paths = paths or [f"{level}.png" for level in grey_levels]
    return [
        {"bytes": encode_image(level), "path": path}
        for level, path in zip(grey_levels, paths, strict=True)
    ]


def write_parquet(path, features=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=2)
    return path


def load_grey_levels(data, rows):
    return [int(pixels[0, 0, 0]) for pixels in load_images(data, rows, (2, 2))]


@pytest.mark.parametrize(
    ("name", "values", "feature"),
    [
        ("labels", [[0, 1], [1], []], {"_type": "List", "feature": CLASS_LABEL}),
        ("labels", [[0, 1], [1], []], [CLASS_LABEL]),
        (
            "objects",
            [{"area": [0.5] * len(ids), "category": ids} for ids in ([0, 1], [1], [])],
            {"_type": "Sequence", "feature": {"category": CLASS_LABEL}},
        ),
        ("objects", [[{"kind": 0}, {"kind": 1}], [{"kind": 1}], []], [{"kind": CLASS_LABEL}]),
    ],
)
def test_parquet_reads_class_names_from_metadata(tmp_path, name, values, feature):
    columns = {"image": create_images([1, 2, 3]), name: values}
    data = read_dataset(write_parquet(tmp_path / "a.parquet", {name: feature}, **columns))
    assert data.labels == tuple(CLASS_NAMES)
    assert data.ground_truth.tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 0]]
    assert load_grey_levels(data, [2, 0, 1]) == [3, 1, 2]


def test_parquet_skips_rows_with_class_minus_one(tmp_path):
    features = {"label": CLASS_LABEL}
    write_parquet(
        tmp_path / "a.parquet", features, image=create_images([1, 2, 3]), label=[1, -1, 0]
    )
    data = read_dataset(tmp_path)
    assert get_labels_by_id(data) == {"1.png": {"cat"}, "3.png": {CLASS_NAMES[0]}}
    assert load_grey_levels(data, [0, 1]) == [1, 3]
    assert has_note(data, "1 row(s)", "no class")


def test_parquet_reads_binary_columns_and_split_column(tmp_path):
    write_parquet(
        tmp_path / "a.parquet",
        {"dog": {"_type": "ClassLabel", "names": ["no", "yes"]}},
        image=[encode_image(level) for level in (1, 2, 3)],
        cat=[True, False, True],
        dog=[0, 1, 1],
        split=["test", "val", "test"],
    )
    data = read_dataset(tmp_path)
    assert get_labels_by_id(data) == {"a/0": {"cat"}, "a/1": {"dog"}, "a/2": {"cat", "dog"}}
    assert get_ids_by_split(data) == {"val": {"a/1"}, "test": {"a/0", "a/2"}}
    assert load_grey_levels(data, data.splits["test"]) == [1, 3]


@pytest.mark.parametrize(
    "pattern",
    [
        "data/{}-0000{}-of-00002-{}.parquet",
        "default/{}/000{}.parquet",
        "{}/part-0000{}-{}-c000.snappy.parquet",
    ],
)
def test_parquet_joins_shards_and_keeps_images_with_equal_paths(tmp_path, pattern):
    for split, offset in [("validation", 0), ("test", 10)]:
        for shard in (0, 1):
            levels = [offset + 3 * shard + row for row in range(3)]
            write_parquet(
                tmp_path / pattern.format(split, shard, f"a{shard}9f"),
                image=create_images(levels, ["0.png", "0.png", "1.png"]),
                tags=[[f"tag{level}"] for level in levels],
            )
    data = read_dataset(tmp_path)
    levels = load_grey_levels(data, range(12))
    assert [levels[row] for row in data.splits["test"]] == list(range(10, 16))
    assert list(get_labels_by_id(data).values()) == [{f"tag{level}"} for level in levels]


def test_parquet_reads_only_the_named_shard(tmp_path):
    for shard in (0, 1):
        path = tmp_path / f"test-0000{shard}-of-00002.parquet"
        write_parquet(path, image=create_images([shard]), tags=[["cat"]])
    data = read_dataset(path)
    assert data.ids == ["1.png"] and has_note(data, "one of 2 shards")


@pytest.mark.parametrize(
    "images",
    [
        ["a.jpg"],
        pa.array([{"path": "a.jpg"}], pa.struct({"bytes": pa.binary(), "path": pa.string()})),
    ],
)
def test_parquet_without_image_bytes_resolves_files(tmp_path, images):
    write_parquet(write_files(tmp_path, ["images/a.jpg"]) / "a.parquet", image=images, tags=["cat"])
    assert get_image_paths(read_dataset(tmp_path), tmp_path) == {"a.jpg": "images/a.jpg"}


def test_parquet_labels_load_when_image_pages_are_corrupt(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", image=create_images([1, 2, 3]), cat=[1, 0, 1])
    chunk = pq.read_metadata(path).row_group(0).column(0)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(bytes(chunk.total_compressed_size))
    data = read_dataset(path)
    assert data.ground_truth.tolist() == [[1], [0], [1]]
    assert isinstance(load_images(data, [0], (2, 2))[0], UnreadableImageError)
    assert load_grey_levels(data, [2]) == [3]


@pytest.mark.parametrize(("cache_bytes", "max_read_count"), [(1 << 20, 1), (400, 2), (1, 1)])
def test_parquet_random_access_bounds_row_group_reads(
    tmp_path, monkeypatch, cache_bytes, max_read_count
):
    path = write_parquet(tmp_path / "a.parquet", image=create_images(range(20)), cat=[1] * 20)
    data = read_dataset(path)
    read_counts, iter_batches = Counter(), pq.ParquetFile.iter_batches

    def count_reads(file, batch_size, row_groups, *arguments, **options):
        read_counts.update(row_groups)
        return iter_batches(file, batch_size, row_groups, *arguments, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", count_reads)
    monkeypatch.setattr(parquet_images, "CACHE_BYTES", cache_bytes)
    rows = random.Random(0).choices(range(20), k=200)
    assert load_grey_levels(data, rows) == rows
    assert max(read_counts.values()) == max_read_count


def test_data_hashes_change_with_embedded_image(tmp_path):
    def compute_hashes():
        data = read_dataset(tmp_path)
        return compute_data_fingerprint(data, ["test"]), hash_data_metadata(data, "test")

    write_parquet(tmp_path / "test.parquet", image=create_images([1], ["a.png"]), cat=[1])
    original = compute_hashes()
    assert compute_hashes() == original
    write_parquet(tmp_path / "test.parquet", image=create_images([200], ["a.png"]), cat=[1])
    assert not set(compute_hashes()) & set(original)


def test_parquet_rejects_invalid_files(tmp_path):
    images = create_images([1])
    assert_rejected(write_files(tmp_path / "a", {"a.parquet": "text"}), "not a readable Parquet")
    path = write_parquet(tmp_path / "b.parquet", {"label": CLASS_LABEL}, image=images, label=[3])
    assert_rejected(path, "class index 3")
    path = write_parquet(tmp_path / "c.parquet", left=images, right=create_images([2]), cat=[1])
    assert_rejected(path, "'left', 'right'", "image_column")
    assert load_grey_levels(read_dataset(path, image_column="right"), [0]) == [2]
