import os

import pytest

# On models this small, threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker. So do all the builder's, which share their exports."""
    for item in items:
        group = "builder" if item.path.parent.name == "builder" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
