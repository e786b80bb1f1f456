import pytest
from data_support import write_files


@pytest.fixture
def write_table(tmp_path):
    """Write a table's text under `tmp_path`, and return its path."""
    return lambda text, name="labels.csv": write_files(tmp_path, {name: text}) / name
