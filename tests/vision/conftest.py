import functools

import pytest
from helpers.vision import TinyVision

import gemmule


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    return functools.cache(lambda name: TinyVision.build(name, tmp_path_factory.mktemp("vision") / name))


@pytest.fixture(scope="session")
def paligemma(vision):
    with gemmule.load(vision("paligemma2").folder) as model:
        yield model
