import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pytest_configure():
    # Processes that tests start must import this checkout, whatever is installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans, with `volumes/` and `formats/` in it."""
    folder = os.environ.get("MONAI_EXT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("MONAI_EXT_DATA doesn't name a folder of real scans")
    return Path(folder).resolve()
