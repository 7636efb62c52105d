# Makes @prefix@.o, for @target@, a library of a CMake project. Written by nnopt.
#
#   add_subdirectory(this/folder)
#   target_link_libraries(your_program PRIVATE nnopt::@prefix@)

cmake_minimum_required(VERSION 3.13...3.25)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(@library@ C)
endif()

add_library(@library@ STATIC @prefix@.o @prefix@.h)
add_library(nnopt::@prefix@ ALIAS @library@)
target_include_directories(@library@ INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")

# There is nothing to compile, so either language can make the archive.
if(CMAKE_C_COMPILER_LOADED)
  set(language C)
else()
  set(language CXX)
endif()
set_target_properties(@library@ PROPERTIES LINKER_LANGUAGE ${language})

# The other compilers have libm in their C library.
if(CMAKE_${language}_COMPILER_ID MATCHES "^(GNU|Clang|AppleClang)$")
  target_link_libraries(@library@ INTERFACE @libraries@)
endif()
