cmake_minimum_required(VERSION 3.18)
project(allreduce LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(ALLREDUCE_CPU_KERNELS "Build the CPU's kernels, which take most of the time" ON)

find_package(Threads REQUIRED)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(Python_Interpreter_FOUND AND NOT EXISTS "${Python_INCLUDE_DIRS}/Python.h")
  set(version ${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  message(FATAL_ERROR
    "Building allreduce needs Python's headers, and ${Python_EXECUTABLE} has no Python.h.\n"
    "  Debian, Ubuntu: apt install python${version}-dev\n"
    "  Fedora, RHEL:   dnf install python${version}-devel\n"
    "The Pythons of conda-forge, uv and pyenv come with their headers.")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

# The executor. It links neither CUDA, NCCL nor PyTorch, and finds what it needs at run time.
file(GLOB host_sources CONFIGURE_DEPENDS csrc/host/*.cpp)
nanobind_add_module(_native NOMINSIZE ${host_sources})
# A warm call passes through most files. In one unit, the compiler can inline across them.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(_native PRIVATE csrc)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(_native PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O2> -fno-plt -Wall -Wextra -Wno-psabi)
install(TARGETS _native LIBRARY DESTINATION allreduce)

# The CPU's kernels, once for each instruction set. The executor loads one of them.
function(add_kernels name)
  add_library(${name} MODULE csrc/cpu_entry.cpp)
  target_include_directories(${name} PRIVATE csrc)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  # Fused or reordered arithmetic would change the bits. Packs never cross a library's boundary, so
  # the note about their calling convention does not apply.
  target_compile_options(${name} PRIVATE
    -O2 -fno-gcse -finline-limit=3000 -fno-fast-math -ffp-contract=off -fno-exceptions -Wall -Wextra
    -Wno-psabi ${ARGN})
  install(TARGETS ${name} LIBRARY DESTINATION allreduce/lib)
endfunction()

if(ALLREDUCE_CPU_KERNELS)
  add_kernels(kernels_baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_kernels(kernels_avx2 -mavx2 -mf16c -mtune=haswell)
  endif()
endif()

# NVRTC compiles the GPU kernels from these on the user's machine.
install(DIRECTORY csrc DESTINATION allreduce)
