cmake_minimum_required(VERSION 3.18)
project(parallel_nets LANGUAGES NONE)

if(WIN32)  # where a checkout often has no symlinks, and needs none
  message(WARNING "parallel_nets: no kernel is built on Windows")
  return()
endif()
if(NOT EXISTS ${PROJECT_SOURCE_DIR}/csrc/native/native.cmake)
  message(FATAL_ERROR "csrc/native must be a symlink to the repository's native/ folder. "
                      "Build from an sdist, or from a whole clone with core.symlinks=true.")
endif()
include(csrc/native/native.cmake)
if(NOT NATIVE_FOUND)
  return()
endif()

native_module(_kernel csrc/module.cpp csrc/optimizer.cpp csrc/program.cpp)
target_compile_options(_kernel PRIVATE -Wall -Wextra)

set(flags -Wall -Wextra -ffp-contract=fast -fno-math-errno)
native_kernels(_kernel csrc/simd/kernels.cpp baseline ${flags})
native_kernels(_kernel csrc/simd/kernels.cpp avx2 ${flags} -mavx2 -mfma)
native_kernels(_kernel csrc/simd/kernels.cpp avx512 ${flags} -mavx512f -mavx512dq -mavx512vl -mfma)
