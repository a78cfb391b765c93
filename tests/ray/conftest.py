import pytest

from benchmarks.ray_cluster.nodes import cluster


@pytest.fixture(scope="session")
def nodes():
    with cluster() as nodes:
        yield nodes
