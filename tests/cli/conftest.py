import os
from unittest.mock import patch

import pytest


@pytest.fixture
def scratch_folder(tmp_path, monkeypatch):
    """An empty working folder. The seed that a command puts in the environment goes with it."""
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        yield tmp_path
