cmake_minimum_required(VERSION 3.20)
project(lamina LANGUAGES NONE)

option(LAMINA_WIDE_PORTABLE "Give the portable ISA AVX-512's lanes and tiles, to test them on any CPU" OFF)
option(LAMINA_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Threads)
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
endif()
if(NOT (CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" AND Threads_FOUND AND Python_Development.Module_FOUND))
  message(WARNING "The kernels need GCC or Clang, and Python's headers. Lamina will run its slower PyTorch ops.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(LAMINA_SANITIZE)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
file(GLOB bindings CONFIGURE_DEPENDS csrc/*.cpp csrc/bindings/*.cpp)
nanobind_add_module(_native ${bindings})
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)

file(GLOB kernels CONFIGURE_DEPENDS csrc/kernels/*.cpp)
function(add_isa name)
  add_library(${name} OBJECT ${kernels})
  target_include_directories(${name} PRIVATE csrc)
  target_compile_definitions(${name} PRIVATE LAMINA_ISA=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# The order matters. Each ISA may emit its own copy of an inline library function, and the linker keeps the first,
# so that must be the one that every CPU can run.
add_isa(portable $<$<BOOL:${LAMINA_WIDE_PORTABLE}>:-DLAMINA_WIDE_PORTABLE>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c
            "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
endif()

install(TARGETS _native LIBRARY DESTINATION lamina)
