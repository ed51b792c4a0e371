# Builds a kernel wheel: its launchers, and one code object for each target and .hip file.
#
#   kitchen_add_wheel(kitchen_gemm
#     LAUNCHERS a.cpp ...       the pybind11 module `_launchers`
#     KERNELS a.hip ...         for every target
#     MATRIX_KERNELS b.hip ...  for targets with matrix instructions: all but gfx10.3
#     HOPPER_KERNELS c.hip ...) for sm_90a alone
#
# Code objects install as <package>/code/<target>/<stem>.gz, and a launcher asks for one by its stem.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

function(kitchen_add_wheel package)
  cmake_parse_arguments(PARSE_ARGV 1 wheel "" "" "LAUNCHERS;KERNELS;MATRIX_KERNELS;HOPPER_KERNELS")
  set(scripts "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  get_filename_component(headers "${scripts}/../hip_include" ABSOLUTE)
  set(includes "${headers}" "${CMAKE_CURRENT_SOURCE_DIR}/csrc")
  set(code "${CMAKE_CURRENT_BINARY_DIR}/code")

  # Hidden symbols keep one wheel's inline statics from merging with another's.
  pybind11_add_module(_launchers NO_EXTRAS ${wheel_LAUNCHERS})
  set_target_properties(_launchers PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(_launchers PRIVATE cxx_std_20)
  target_include_directories(_launchers PRIVATE ${includes})
  target_link_libraries(_launchers PRIVATE ${CMAKE_DL_LIBS})
  if(NOT MSVC)
    target_compile_options(_launchers PRIVATE -O1 -Wall -Wextra -Wno-missing-field-initializers)
  endif()
  install(TARGETS _launchers DESTINATION ${package})

  # pip sets it with --config-settings cmake.define.KITCHEN_ARCHS=..., and it beats the environment's.
  if(KITCHEN_ARCHS)
    set(ENV{KITCHEN_ARCHS} "${KITCHEN_ARCHS}")
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${scripts}/targets.py" "${code}/index.json"
    OUTPUT_VARIABLE targets
    COMMAND_ERROR_IS_FATAL ANY)
  install(FILES "${code}/index.json" DESTINATION ${package}/code)

  foreach(entry IN LISTS targets)
    string(REGEX MATCH "^(.+)=(.+)$" _ "${entry}")
    set(target "${CMAKE_MATCH_1}")
    set(sources ${wheel_KERNELS})
    if(NOT CMAKE_MATCH_2 STREQUAL "gfx10.3")
      list(APPEND sources ${wheel_MATRIX_KERNELS})
    endif()
    if(target STREQUAL "sm_90a")
      list(APPEND sources ${wheel_HOPPER_KERNELS})
    endif()

    set(images "")
    foreach(source IN LISTS sources)
      get_filename_component(stem "${source}" NAME_WE)
      get_filename_component(source "${source}" ABSOLUTE)
      set(image "${code}/${target}/${stem}.gz")
      add_custom_command(
        OUTPUT "${image}"
        COMMAND "${Python_EXECUTABLE}" -B "${scripts}/compile_kernel.py" ${target} "${source}" "${image}"
                ${includes}
        DEPENDS "${source}" "${scripts}/compile_kernel.py"
        DEPFILE "${code}/${target}/${stem}.d"
        COMMENT "Compiling ${stem} for ${target}"
        VERBATIM)
      list(APPEND images "${image}")
    endforeach()
    add_custom_target(code_${target} ALL DEPENDS ${images})
    install(FILES ${images} DESTINATION ${package}/code/${target})
  endforeach()
endfunction()
