cmake_minimum_required(VERSION 3.21)
project(kitchen_quant LANGUAGES CXX)

# An sdist carries its own copy of shared/.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/shared/cmake" "${PROJECT_SOURCE_DIR}/../../shared/cmake")
include(Kitchen)

kitchen_add_wheel(kitchen_quant
  LAUNCHERS csrc/launchers.cpp
  KERNELS csrc/fp8.hip csrc/int8.hip csrc/convrot.hip csrc/adaln.hip
          csrc/low_bit/expand.hip csrc/low_bit/rowwise.hip csrc/low_bit/blocks.hip csrc/low_bit/levels.hip)
