import os

import pytest

os.environ["MNNJAX_CACHE"] = "off"  # for child processes too: no test touches the user's own cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Turns the compile cache on, and gives its directory."""
    monkeypatch.setenv("MNNJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "programs"
