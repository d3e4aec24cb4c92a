"""These tests need PyTorch. Where it is not installed, they are not collected."""

from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Returns the folder of a seeded model of an architecture, which both libraries load alike."""
    import architectures

    root = tmp_path_factory.mktemp("architectures")

    def folder_of(name):
        if not (root / name).exists():
            architectures.add_classic_keys(name, architectures.save(name, root / name))
        return root / name

    return folder_of
