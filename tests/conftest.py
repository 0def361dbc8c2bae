import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """A trace slows with each class of module in the process, so small models go before zoos."""
    items.sort(key=lambda item: item.path.parent.name not in ("tracing", "runtime", "fuzzing"))
