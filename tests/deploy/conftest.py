import os
from pathlib import Path

import pytest
from deploy.cpp_programs import build, require_cpp_tools


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The directory of the C++ tests and examples, built with ASan and UBSan.

    Set FXHOOKS_BUILD_DIR to keep it between runs.
    """
    require_cpp_tools()
    directory = Path(os.environ.get("FXHOOKS_BUILD_DIR") or tmp_path_factory.mktemp("cpp"))
    build(directory)
    return directory
