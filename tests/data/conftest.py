import pytest


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Each new entry looks at all the others, and these tests make a thousand."""
    monkeypatch.setenv("FLOWKIT_CACHE", f"{tmp_path}-cache")
