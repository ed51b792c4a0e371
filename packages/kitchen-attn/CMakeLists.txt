cmake_minimum_required(VERSION 3.21)
project(kitchen_attn LANGUAGES CXX)

# An sdist carries its own copy of shared/.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/shared/cmake" "${PROJECT_SOURCE_DIR}/../../shared/cmake")
include(Kitchen)

kitchen_add_wheel(kitchen_attn
  LAUNCHERS csrc/launchers.cpp
  KERNELS csrc/rope.hip)
