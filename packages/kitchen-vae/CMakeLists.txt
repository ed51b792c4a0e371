cmake_minimum_required(VERSION 3.21)
project(kitchen_vae LANGUAGES CXX)

# An sdist carries its own copy of shared/.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/shared/cmake" "${PROJECT_SOURCE_DIR}/../../shared/cmake")
include(Kitchen)

kitchen_add_wheel(kitchen_vae
  LAUNCHERS csrc/launchers.cpp
  KERNELS csrc/conv/conv.hip csrc/conv/fold_filters.hip csrc/norm/norm.hip csrc/norm/norm_stats.hip
          csrc/int8/conv_int8.hip csrc/int8/quantize_conv.hip
  HOPPER_KERNELS csrc/hopper/conv_hopper.hip csrc/hopper/quantize_hopper.hip)
