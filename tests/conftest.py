import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the marks in this hook too
def pytest_collection_modifyitems(items):
    # A trace slows with each class of module in the process, so small models go before zoos.
    items.sort(key=lambda item: item.path.parent.name not in ("tracing", "runtime", "fuzzing"))
    for item in items:
        # One worker runs all of a file, for its fixtures, and all that needs the C++ build.
        group = "cpp" if "built" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
