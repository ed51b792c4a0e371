cmake_minimum_required(VERSION 3.21)
project(kitchen_attn LANGUAGES CXX)

# An sdist carries its own copy of shared/.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/shared/cmake" "${PROJECT_SOURCE_DIR}/../../shared/cmake")
include(Kitchen)

kitchen_add_wheel(kitchen_attn
  LAUNCHERS csrc/launchers.cpp
  KERNELS csrc/attention.hip csrc/attention_prepare.hip csrc/rope.hip csrc/sol_pool.hip csrc/sol_route.hip
          csrc/sol_tokens.hip
  HOPPER_KERNELS csrc/attention_hopper.hip)
