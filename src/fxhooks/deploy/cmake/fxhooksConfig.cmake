# Defines the target fxhooks::fxhooks: the headers, C++20 and libtorch.
#
# If find_package(Torch) came first, that libtorch is used. Otherwise it is linked directly, as
# find_package(Torch) demands a CUDA toolkit whenever the torch wheel is a CUDA build.

if(TARGET fxhooks::fxhooks)
  return()
endif()

# In order: the one CMake was pointed at, the one installed beside fxhooks, Python's.
function(_fxhooks_find_torch)
  set(candidates ${CMAKE_PREFIX_PATH})
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
    list(APPEND candidates "${prefix}/../..") # torch.utils.cmake_prefix_path
  endforeach()
  if(Torch_DIR)
    list(PREPEND candidates "${Torch_DIR}/../../..")
  endif()
  list(APPEND candidates "${CMAKE_CURRENT_LIST_DIR}/../../../torch")
  foreach(python IN ITEMS ${Python_EXECUTABLE} ${Python3_EXECUTABLE} python python3)
    execute_process(
      COMMAND "${python}" -c
        "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    list(APPEND candidates ${directory})
  endforeach()
  foreach(candidate IN LISTS candidates)
    get_filename_component(candidate "${candidate}" ABSOLUTE)
    if(EXISTS "${candidate}/include/torch/library.h")
      set(FXHOOKS_TORCH_DIR "${candidate}" CACHE PATH "Holds libtorch's include/ and lib/" FORCE)
      return()
    endif()
  endforeach()
endfunction()

if(NOT TARGET torch)
  if(NOT FXHOOKS_TORCH_DIR)
    _fxhooks_find_torch()
  endif()
  if(NOT EXISTS "${FXHOOKS_TORCH_DIR}/include/torch/library.h")
    set(fxhooks_FOUND FALSE)
    string(CONCAT fxhooks_NOT_FOUND_MESSAGE
      "fxhooks found no libtorch. Activate the Python environment that has torch, or set "
      "FXHOOKS_TORCH_DIR (now '${FXHOOKS_TORCH_DIR}') to the directory that holds libtorch's "
      "include/ and lib/.")
    return()
  endif()
endif()

function(_fxhooks_add_target)
  add_library(fxhooks::fxhooks INTERFACE IMPORTED)
  get_filename_component(headers "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
  target_include_directories(fxhooks::fxhooks INTERFACE "${headers}")
  target_compile_features(fxhooks::fxhooks INTERFACE cxx_std_20)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # An exported model needs libtorch.so loaded, though the program uses none of its symbols.
    target_link_options(fxhooks::fxhooks INTERFACE "LINKER:--no-as-needed")
  endif()
  if(TARGET torch)
    target_link_libraries(fxhooks::fxhooks INTERFACE torch)
    return()
  endif()
  target_include_directories(fxhooks::fxhooks INTERFACE
    "${FXHOOKS_TORCH_DIR}/include" "${FXHOOKS_TORCH_DIR}/include/torch/csrc/api/include")
  foreach(name IN ITEMS torch torch_cpu c10)
    unset(_fxhooks_library CACHE)
    find_library(_fxhooks_library ${name} PATHS "${FXHOOKS_TORCH_DIR}/lib" NO_DEFAULT_PATH)
    if(NOT _fxhooks_library)
      message(FATAL_ERROR "fxhooks found no library '${name}' in ${FXHOOKS_TORCH_DIR}/lib.")
    endif()
    target_link_libraries(fxhooks::fxhooks INTERFACE "${_fxhooks_library}")
  endforeach()
  unset(_fxhooks_library CACHE)
endfunction()

_fxhooks_add_target()
