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
endfunction()

# Designated initialisers leave fields at their defaults on purpose, hence the one exception.
function(braid_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                         $<$<BOOL:${BRAID_WARNINGS_AS_ERRORS}>:-Werror>)
endfunction()
