cmake_minimum_required(VERSION 3.18...3.31)
project(param_store LANGUAGES NONE)

# The build backend sets CXX to the compiler that built Python, which may not be the one here.
if("$ENV{CXX}" MATCHES "^([^/ ]+)( |$)")
  find_program(NAMED_COMPILER "${CMAKE_MATCH_1}" PATHS ENV PATH NO_DEFAULT_PATH)
  if(NOT NAMED_COMPILER)
    unset(ENV{CXX})
  endif()
endif()

# Without a compiler or Python's headers the package installs anyway and runs on its plain twin.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: param_store will use its slower NumPy kernels.")
  return()
endif()
enable_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No Python headers: param_store will use its slower NumPy kernels.")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NOMINSIZE csrc/module.cpp)
target_compile_features(_native PRIVATE cxx_std_17)
# Without fused multiply-adds every instruction set gives the same bits, so a log written on one
# machine replays exactly on another. The other two flags let square roots and selects vectorise.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION param_store)
