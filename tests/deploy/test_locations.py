"""Finding the headers and the CMake package."""

import sys
from pathlib import Path

import pytest
import torch
from deploy.cpp_programs import attempt, require_cpp_tools, run

from fxhooks.deploy.locations import cmake_dir, include_dir

TORCH_DIR = Path(torch.__file__).parent


def test_the_headers_are_in_the_include_dir():
    headers = {path.name for path in Path(include_dir(), "fxhooks").glob("*.h")}
    assert headers == {"hooked.h", "model.h", "removable_handle.h"}


@pytest.fixture
def configure(tmp_path):
    require_cpp_tools()
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\n"
        "project(user CXX)\n"
        "find_package(fxhooks REQUIRED)\n"
        "find_package(fxhooks REQUIRED)\n"
        "get_target_property(libraries fxhooks::fxhooks INTERFACE_LINK_LIBRARIES)\n"
        'message(STATUS "${libraries}")\n'
    )
    return "cmake", "-S", tmp_path, "-B", tmp_path / "build"


@pytest.mark.parametrize(
    "options",
    [
        [f"-DCMAKE_PREFIX_PATH={cmake_dir()};{torch.utils.cmake_prefix_path}"],
        [f"-Dfxhooks_DIR={cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"],
    ],
    ids=["prefix path", "python"],
)
def test_cmake_finds_libtorch(configure, options):
    assert str(TORCH_DIR / "lib" / "libtorch_cpu") in run(*configure, *options)


def test_cmake_says_when_libtorch_is_not_there(configure, tmp_path):
    result = attempt(*configure, f"-Dfxhooks_DIR={cmake_dir()}", f"-DFXHOOKS_TORCH_DIR={tmp_path}")
    assert result.returncode != 0
    assert "fxhooks found no libtorch" in result.stderr
