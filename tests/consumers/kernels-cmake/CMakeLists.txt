cmake_minimum_required(VERSION 3.18)
# The simulator runs PTX, and stands in for the runtime as a shared library.
set(CMAKE_CUDA_ARCHITECTURES 75)
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
project(smooth LANGUAGES CXX CUDA)

find_package(curail 1.0 REQUIRED)
add_executable(smooth smooth.cu)
target_compile_options(smooth PRIVATE -g -lineinfo)

enable_testing()
foreach(profile discrete jetson-orin)
  add_test(NAME ${profile} COMMAND curail::command run --error-exitcode 1 -- $<TARGET_FILE:smooth>)
  set_tests_properties(${profile} PROPERTIES
    ENVIRONMENT "CURAIL_DRIVER=sim;CURAIL_SIM_PROFILE=${profile}")
endforeach()
