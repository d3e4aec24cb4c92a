import pytest
from conversions import seeded_weights, write_folder

import cacheoracle


@pytest.fixture
def seeded():
    return seeded_weights()


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("weights") / "original", seeded_weights())


@pytest.fixture
def audited(original):
    return lambda converted, model=original, **options: cacheoracle.weights(
        converted, model=model, tolerance="noise", **options
    )
