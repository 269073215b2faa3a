# For FetchContent and add_subdirectory: the same targets as the installed package, built by cargo.
cmake_minimum_required(VERSION 3.14)

file(STRINGS Cargo.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(curail VERSION ${version} LANGUAGES NONE)

find_program(CURAIL_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
find_program(CURAIL_MAKE NAMES gmake make)
if(NOT CURAIL_CARGO OR NOT CURAIL_MAKE)
  message(FATAL_ERROR "Building curail needs cargo and make; or install it, and use find_package")
endif()
if(CMAKE_CROSSCOMPILING)
  message(FATAL_ERROR "This builds curail for the host only; see docs/install.md for cross builds")
endif()

set(CURAIL_PROFILE release CACHE STRING "How curail is built: release or dev")
set(CURAIL_TARGET_DIR "${PROJECT_BINARY_DIR}/target" CACHE PATH "Where cargo builds curail")
string(REPLACE dev debug built "${CURAIL_PROFILE}")
set(built "${CURAIL_TARGET_DIR}/${built}")

# Cargo knows what is out of date, so this always runs. The outer make's options are not for it.
add_custom_target(curail_cargo ALL
  COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS "CARGO_TARGET_DIR=${CURAIL_TARGET_DIR}"
    "${CURAIL_MAKE}" "CARGO=${CURAIL_CARGO}" "PROFILE=${CURAIL_PROFILE}"
  BYPRODUCTS "${built}/libcurail.so.${PROJECT_VERSION_MAJOR}" "${built}/libcurail.a"
    "${built}/libcurail_sim.so"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

include(packaging/cmake/curailTargets.cmake)
_curail_import("${PROJECT_SOURCE_DIR}/include" "${built}" ${PROJECT_VERSION_MAJOR} GLOBAL)
foreach(target curail static simulator)
  add_dependencies(curail::${target} curail_cargo)
endforeach()
