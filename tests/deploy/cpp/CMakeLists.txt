cmake_minimum_required(VERSION 3.18)
project(fxhooks_tests CXX)

find_package(fxhooks REQUIRED)
find_package(Threads REQUIRED)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -Wall -Wextra -Werror -Wno-unused-parameter)
add_link_options(${sanitizers})
# Imported targets count as system headers, which would hide warnings in ours.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
include_directories(SYSTEM
  "${FXHOOKS_TORCH_DIR}/include" "${FXHOOKS_TORCH_DIR}/include/torch/csrc/api/include")

add_executable(cases main.cpp hooked_cases.cpp model_cases.cpp)
target_link_libraries(cases PRIVATE fxhooks::fxhooks Threads::Threads)
target_precompile_headers(cases PRIVATE <torch/torch.h>)

add_subdirectory(../../../docs/examples/cpp examples)
foreach(example IN ITEMS layer_summary spectral_norm feature_maps)
  target_precompile_headers(${example} REUSE_FROM cases)
endforeach()
