import pytest

from tests.training.builders import write_tiny_job


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return write_tiny_job(tmp_path_factory.mktemp("job"))
