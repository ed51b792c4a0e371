cmake_minimum_required(VERSION 3.21)
project(kitchen_attn LANGUAGES CXX)

# An sdist carries its own copy of shared/.
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/shared/cmake" "${PROJECT_SOURCE_DIR}/../../shared/cmake")
include(Kitchen)

kitchen_add_wheel(kitchen_attn
  LAUNCHERS csrc/launchers.cpp
  KERNELS csrc/int8/attention.hip csrc/int8/attention_survey.hip csrc/int8/attention_measure.hip
          csrc/int8/attention_pack.hip
          csrc/half/half_attention.hip csrc/half/half_pack.hip
          csrc/window/window_attention.hip csrc/decode/decode.hip
          csrc/rope/rope.hip csrc/rope/rope_tokens.hip
          csrc/sol/sol_pool.hip csrc/sol/sol_route.hip csrc/sol/sol_tokens.hip
  HOPPER_KERNELS csrc/hopper/attention_hopper.hip csrc/hopper/exact_hopper.hip)
