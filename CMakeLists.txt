cmake_minimum_required(VERSION 3.18)
project(kvbaton LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(csrc src/kvbaton/kernels/cpu/csrc)
nanobind_add_module(_native NOMINSIZE ${csrc}/bindings.cpp ${csrc}/fields.cpp ${csrc}/threads.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)

# Each file in ops/ is one operation. This header lists them, so that a new one needs no other edit.
file(GLOB op_files CONFIGURE_DEPENDS ${csrc}/ops/*.h)
foreach(file ${op_files})
  get_filename_component(op ${file} NAME_WE)
  string(APPEND op_includes "#include \"ops/${op}.h\"\n")
  string(APPEND op_list " X(${op})")
endforeach()
file(CONFIGURE OUTPUT generated/all_ops.h CONTENT "${op_includes}#define FOR_EACH_OP(X)${op_list}\n")

# isa.cpp is compiled once per instruction set. Add them oldest first: of the standard library's
# inline functions the linker keeps the first copy, which every later user can also run.
function(add_isa name)
  add_library(${name} OBJECT ${csrc}/isa.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE ${csrc} ${CMAKE_CURRENT_BINARY_DIR}/generated)
  target_compile_definitions(${name} PRIVATE ISA=${name})
  # A multiply and an add are fused only where the source says so, or results would vary by compiler.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION kvbaton/kernels/cpu)
