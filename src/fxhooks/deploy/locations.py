"""Where the C++ library lies in the installed package."""

from pathlib import Path

_HERE = Path(__file__).resolve().parent


def include_dir() -> str:
    """The directory to pass to a C++ compiler as ``-I``, for ``#include <fxhooks/hooked.h>``."""
    return str(_HERE / "include")


def cmake_dir() -> str:
    """The directory to pass to CMake as ``fxhooks_DIR``, for ``find_package(fxhooks)``."""
    return str(_HERE / "cmake")
