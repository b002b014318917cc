import json
import subprocess
import sys
from pathlib import Path

import pytest

LOADED_ON_DEMAND = {"matplotlib", "pennylane", "qiskit_aer", "sklearn", "tensorboard"}


@pytest.mark.slow
def test_importing_loads_little_and_changes_no_global_setting():
    script = Path(__file__).with_name("import_effects.py")
    # -P keeps the folders of tests/ from passing for packages.
    done = subprocess.run([sys.executable, "-P", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    effects = json.loads(done.stdout)
    assert effects["package"] == {"loaded": ["qmetric_lightning"], "changed": []}
    for names in ("accelerate", "every name"):
        assert effects[names]["changed"] == [], names
        assert not LOADED_ON_DEMAND.intersection(effects[names]["loaded"]), names
    assert "lightning" not in effects["accelerate"]["loaded"]
