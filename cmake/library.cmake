# braid_library(NAME FOLDERS folder... [EXCEPT pattern...] [PUBLIC target...] [PRIVATE target...])
#
# Builds the static library braid_NAME from every .cpp file in the folders, so a new file needs no entry here.
# Left out are optional back ends, whose paths match a pattern, and the stand-ins for them, named *absent.cpp.
function(braid_library name)
  cmake_parse_arguments(ARG "" "" "FOLDERS;EXCEPT;PUBLIC;PRIVATE" ${ARGN})
  list(TRANSFORM ARG_FOLDERS APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARG_FOLDERS})
  foreach(pattern absent\\.cpp ${ARG_EXCEPT})
    list(FILTER sources EXCLUDE REGEX ${pattern})
  endforeach()

  add_library(braid_${name} STATIC ${sources})
  target_include_directories(braid_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(braid_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  braid_warnings(braid_${name})
  braid_join_sources(braid_${name})
endfunction()

# braid_back_end(TARGET SOURCE CONDITION [library...])
#
# Adds SOURCE.cpp and its libraries if the variable CONDITION is true, and SOURCE_absent.cpp otherwise.
function(braid_back_end target source condition)
  if(${condition})
    braid_separate_sources(${target} ${source}.cpp)
    target_link_libraries(${target} PRIVATE ${ARGN})
  else()
    braid_separate_sources(${target} ${source}_absent.cpp)
  endif()
endfunction()

# A unity build. Most of a source's compile time, and of clang-tidy's, goes to the headers of LibTorch and of the
# standard library, which are then read once for each batch. Names in a target's anonymous namespaces must differ.
function(braid_join_sources target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${BRAID_UNITY_BUILD} UNITY_BUILD_BATCH_SIZE 16)
endfunction()

# braid_separate_sources(TARGET source...)
#
# Adds sources that are each compiled alone: a back end that a test program replaces at link time, or a slow one.
function(braid_separate_sources target)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# Designated initialisers leave fields at their defaults on purpose, hence the one exception.
function(braid_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                         $<$<BOOL:${BRAID_WARNINGS_AS_ERRORS}>:-Werror>)
endfunction()
