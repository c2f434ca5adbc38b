import pytest


@pytest.fixture(autouse=True)
def _as_users_run_it(monkeypatch):
    monkeypatch.setenv("GEMMULE_CHECKED", "0")
