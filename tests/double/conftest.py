import pytest
import rig


@pytest.fixture(scope="session")
def doubles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doubles")
    return {version: rig.build(version, folder) for version in rig.WHEELS}


@pytest.fixture
def play(doubles, tmp_path):
    """Calls `function(machine, tmp_path, *args)` in a new process."""
    return lambda function, *args, version="newest": rig.play(doubles[version], function, tmp_path, *args)
