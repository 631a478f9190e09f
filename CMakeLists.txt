cmake_minimum_required(VERSION 3.18...3.30)
project(rbserver LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "rbserver needs Linux: it relies on futexes and open-file-description locks.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS rbserver/table/native/python/module.cpp)
target_include_directories(_native PRIVATE rbserver/table/native)
# Fused multiply-adds round differently, and seeded results must not depend on the CPU.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off)
# Every sampler is compiled for every window. That would use up GCC's allowance for inlining, and
# leave calls in the loops over rows.
target_compile_options(_native PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=300>)

find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

install(TARGETS _native LIBRARY DESTINATION rbserver/table)
