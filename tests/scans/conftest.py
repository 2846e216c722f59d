import pytest
from small_scans import TRAIN_ARGUMENTS, invoke

from pyg_dense.datasets import write_synthetic_scans


@pytest.fixture(scope="session")
def scan_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("village")
    write_synthetic_scans(directory, size=24, density=6)
    return directory


@pytest.fixture(scope="session")
def run_directory(scan_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    arguments = [*TRAIN_ARGUMENTS, "--batch-size", 8, "--epochs", 2]
    assert "Whole scans" in invoke("train", "--data", scan_directory, "--out", directory, *arguments).stdout
    return directory
