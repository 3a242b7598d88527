cmake_minimum_required(VERSION 3.18)
project(allreduce LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

# Plain libraries for ctypes, so that one wheel serves every Python.
function(add_native_library name source)
  add_library(${name} MODULE ${source})
  target_include_directories(${name} PRIVATE csrc)
  target_link_libraries(${name} PRIVATE Threads::Threads)
  # Fused or reordered arithmetic would change the bits. Packs never cross a library's boundary, so
  # the note about their calling convention does not apply.
  target_compile_options(${name} PRIVATE
    -O2 -fno-gcse -finline-limit=3000 -fno-fast-math -ffp-contract=off -fno-exceptions -Wall -Wextra
    -Wno-psabi ${ARGN})
  install(TARGETS ${name} LIBRARY DESTINATION allreduce/lib)
endfunction()

add_native_library(control csrc/host/control.cpp)
add_native_library(queue csrc/host/queue.cpp)
target_link_libraries(queue PRIVATE ${CMAKE_DL_LIBS})
add_native_library(kernels_baseline csrc/cpu_entry.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_native_library(kernels_avx2 csrc/cpu_entry.cpp -mavx2 -mf16c -mtune=haswell)
endif()

# NVRTC compiles the GPU kernels from these on the user's machine.
install(DIRECTORY csrc DESTINATION allreduce)
