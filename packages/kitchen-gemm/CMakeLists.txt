cmake_minimum_required(VERSION 3.21)
project(kitchen_gemm LANGUAGES CXX)

# An sdist carries its own copy of shared/.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/shared/cmake" "${PROJECT_SOURCE_DIR}/../../shared/cmake")
include(Kitchen)

kitchen_add_wheel(kitchen_gemm
  LAUNCHERS csrc/launchers.cpp
  KERNELS csrc/gemm_i8.hip csrc/gemv_i8.hip csrc/gemm_e4m3.hip csrc/gemm_f16.hip csrc/gemm_bf16.hip
          csrc/gemm_low_rank.hip csrc/gemm_wide.hip csrc/gemm_i4.hip csrc/gemv_packed.hip csrc/widen.hip
  HOPPER_KERNELS csrc/hopper/gemm_hopper.hip)
