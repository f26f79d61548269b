# braid_library(NAME SOURCES file... [PUBLIC target...] [PRIVATE target...])
#
# Makes the static library braid_NAME from the current folder. Its include path holds a link to
# this folder alone, so an #include that points up the layers does not compile.
function(braid_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  set(include_root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${include_root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_root}/${folder} SYMBOLIC)

  add_library(braid_${name} STATIC ${ARG_SOURCES})
  target_include_directories(braid_${name} PUBLIC ${include_root})
  target_link_libraries(braid_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  braid_warnings(braid_${name})
  braid_join_sources(braid_${name})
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
