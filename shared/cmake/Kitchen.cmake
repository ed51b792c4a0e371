# Builds a kernel wheel: its launchers, and one code object for each target and .hip file.
#
#   kitchen_add_wheel(kitchen_gemm
#     LAUNCHERS a.cpp ...       the pybind11 module `_launchers`
#     KERNELS a.hip ...         for every target whose family multiplies what the file's `// Needs:` names
#     HOPPER_KERNELS b.hip ...) for sm_90a alone
#
# Code objects install as <package>/code/<family>/<stem>.tar.xz, and a launcher asks for one by its stem.

if(NOT COMMAND kitchen_add_cross_module)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(pybind11 CONFIG REQUIRED)

function(kitchen_add_wheel package)
  cmake_parse_arguments(PARSE_ARGV 1 wheel "" "" "LAUNCHERS;KERNELS;HOPPER_KERNELS")
  set(scripts "${CMAKE_CURRENT_FUNCTION_LIST_DIR}")
  get_filename_component(headers "${scripts}/../hip_include" ABSOLUTE)
  set(includes "${headers}" "${CMAKE_CURRENT_SOURCE_DIR}/csrc")
  set(code "${CMAKE_CURRENT_BINARY_DIR}/code")

  if(COMMAND kitchen_add_cross_module)
    kitchen_add_cross_module(_launchers ${package} ${wheel_LAUNCHERS})
  else()
    pybind11_add_module(_launchers NO_EXTRAS ${wheel_LAUNCHERS})
  endif()
  # Hidden symbols keep one wheel's inline statics from merging with another's.
  set_target_properties(_launchers PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(_launchers PRIVATE cxx_std_20)
  target_include_directories(_launchers PRIVATE ${includes})
  target_link_libraries(_launchers PRIVATE ${CMAKE_DL_LIBS})
  if(NOT MSVC)
    target_compile_options(_launchers PRIVATE -O1 -Wall -Wextra -Wno-missing-field-initializers)
  endif()
  install(TARGETS _launchers DESTINATION ${package})

  # A release's wheels for other systems and Pythons take the code folder of its first.
  if(KITCHEN_BUILT_CODE)
    install(DIRECTORY "${KITCHEN_BUILT_CODE}/" DESTINATION ${package}/code)
    return()
  endif()

  # pip sets it with --config-settings cmake.define.KITCHEN_ARCHS=..., and it beats the environment's.
  if(KITCHEN_ARCHS)
    set(ENV{KITCHEN_ARCHS} "${KITCHEN_ARCHS}")
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -B "${scripts}/plan_build.py" "${code}/index.json"
            --kernels ${wheel_KERNELS} --hopper-kernels ${wheel_HOPPER_KERNELS}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    OUTPUT_VARIABLE plan
    COMMAND_ERROR_IS_FATAL ANY)
  install(FILES "${code}/index.json" DESTINATION ${package}/code)

  set(archives "")
  foreach(entry IN LISTS plan)
    string(REGEX MATCH "^(.+)[|](.+)[|](.+)$" _ "${entry}")
    get_filename_component(source "${CMAKE_MATCH_1}" ABSOLUTE)
    get_filename_component(stem "${source}" NAME_WE)
    set(family "${CMAKE_MATCH_2}")
    string(REPLACE "," ";" targets "${CMAKE_MATCH_3}")

    set(objects "")
    foreach(target IN LISTS targets)
      set(object "${code}/${target}/${stem}.co")
      add_custom_command(
        OUTPUT "${object}"
        COMMAND "${Python_EXECUTABLE}" -B "${scripts}/compile_kernel.py" ${target} "${source}" "${object}"
                ${includes}
        DEPENDS "${source}" "${scripts}/compile_kernel.py" "${scripts}/targets.json"
        DEPFILE "${code}/${target}/${stem}.d"
        COMMENT "Compiling ${stem} for ${target}"
        VERBATIM)
      list(APPEND objects "${object}")
    endforeach()

    set(archive "${code}/${family}/${stem}.tar.xz")
    add_custom_command(
      OUTPUT "${archive}"
      COMMAND "${Python_EXECUTABLE}" -B "${scripts}/pack_code.py" "${archive}" ${objects}
      DEPENDS ${objects} "${scripts}/pack_code.py"
      COMMENT "Packing ${stem} for ${family}"
      VERBATIM)
    install(FILES "${archive}" DESTINATION ${package}/code/${family})
    list(APPEND archives "${archive}")
  endforeach()
  add_custom_target(code_objects ALL DEPENDS ${archives})
endfunction()
