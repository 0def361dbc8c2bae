cmake_minimum_required(VERSION 3.18)
project(fxhooks_examples CXX)

find_package(fxhooks REQUIRED)

foreach(example IN ITEMS layer_summary spectral_norm feature_maps)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE fxhooks::fxhooks)
endforeach()
