cmake_minimum_required(VERSION 3.18)
project(lstm_ops LANGUAGES NONE)

# The build backend sets CXX to the compiler that built Python, which may not be the one here.
if("$ENV{CXX}" MATCHES "^([^/ ]+)( |$)")
  find_program(NAMED_COMPILER "${CMAKE_MATCH_1}" PATHS ENV PATH NO_DEFAULT_PATH)
  if(NOT NAMED_COMPILER)
    unset(ENV{CXX})
  endif()
endif()

# Without a compiler that has GCC's vector extensions the package installs on its plain twin.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC OR WIN32 OR NOT Python_FOUND)
  message(WARNING "lstm-ops: GCC or Clang, or Python's headers, not found; no native kernel is built")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

nanobind_add_module(_kernel NOMINSIZE
  csrc/backward.cpp csrc/forward.cpp csrc/module.cpp csrc/plan.cpp csrc/scratch.cpp csrc/threads.cpp)
target_compile_options(_kernel PRIVATE -Wall -Wextra)

# One vector source, compiled once per instruction set.
function(add_instruction_set name)
  add_library(${name} OBJECT csrc/simd/kernels.cpp)
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE LSTM_KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_kernel PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CMAKE_OSX_ARCHITECTURES MATCHES "arm64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(_kernel PRIVATE LSTM_X86_KERNELS)
endif()

# torch's Linux builds load libgomp, which a GCC build then shares. A second runtime's threads
# would spin against torch's, so every other build runs on one thread.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_kernel PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

install(TARGETS _kernel LIBRARY DESTINATION lstm_ops)
