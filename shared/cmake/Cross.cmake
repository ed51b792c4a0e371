# The toolchain of release wheels: zig, for another system and Python than those that run the build.
#
# tools/release.py names them in the environment, which CMake's own trial builds inherit.

set(CMAKE_SYSTEM_NAME "$ENV{KITCHEN_CROSS_SYSTEM}")
set(CMAKE_SYSTEM_PROCESSOR x86_64)
# zig builds its C++ library anew for each mix of these flags, in minutes, so every command has the same.
set(CMAKE_CXX_COMPILER "$ENV{KITCHEN_CROSS_ZIG}" c++ -target "$ENV{KITCHEN_CROSS_TRIPLE}" -O1 -s -fPIC)
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
set(PYBIND11_NOPYTHON ON)

function(kitchen_add_cross_module name package)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX "$ENV{KITCHEN_CROSS_SUFFIX}")
  target_include_directories(${name} SYSTEM PRIVATE "$ENV{KITCHEN_CROSS_HEADERS}")
  target_link_libraries(${name} PRIVATE pybind11::headers $ENV{KITCHEN_CROSS_LIBRARY})
  # Each module holds its own C++ runtime. With pybind11's state shared, as it is by default, the module that
  # loaded first would be asked to translate the others' exceptions, and would not know their types.
  target_compile_definitions(${name} PRIVATE PYBIND11_COMPILER_TYPE="_${package}")
endfunction()
