cmake_minimum_required(VERSION 3.18)
project(lstm_ops LANGUAGES NONE)

if(WIN32)  # where a checkout often has no symlinks, and needs none
  message(WARNING "lstm_ops: no kernel is built on Windows")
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

native_module(_kernel
  csrc/backward.cpp csrc/direct.cpp csrc/forward.cpp csrc/instructions.cpp csrc/module.cpp
  csrc/plan.cpp)
target_compile_options(_kernel PRIVATE -Wall -Wextra)

set(flags -Wall -Wextra -ffp-contract=fast -fno-math-errno)
set(baseline ${flags})
set(avx2 ${flags} -mavx2 -mfma)
set(avx512 ${flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
foreach(isa baseline avx2 avx512)
  native_kernels(_kernel csrc/simd/kernels.cpp ${isa} ${${isa}})
  native_kernels(_kernel csrc/simd/narrow_kernels.cpp ${isa}_narrow ${${isa}})
endforeach()

# The dot-product instructions, where both the compiler and its assembler know them.
include(CheckCXXSourceCompiles)
function(dot_kernels name instruction)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("int main() { asm(\"${instruction}\" ::); }" knows_${name})
  if(knows_${name})
    native_kernels(_kernel csrc/simd/narrow_kernels.cpp ${name} ${ARGN})
  endif()
endfunction()
dot_kernels(avx2_vnni "%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0" ${avx2} -mavxvnni)
dot_kernels(avx512_vnni "vpdpbusd %%zmm0, %%zmm0, %%zmm0" ${avx512} -mavx512vnni)
dot_kernels(avx512_bf16 "vdpbf16ps %%zmm0, %%zmm0, %%zmm0" ${avx512} -mavx512vnni -mavx512bf16)
