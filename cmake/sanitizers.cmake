# What the presets `asan` and `tsan` add to every program. They use Clang, as GCC takes up to six times as long
# over the kernels, and its two runtimes cannot share a report file.
if(NOT BRAID_SANITIZE)
  return()
endif()

# The last is because LibTorch names its templates as GCC does.
set(sanitizer_flags -fsanitize=${BRAID_SANITIZE} -fno-omit-frame-pointer -fclang-abi-compat=17)
add_compile_options(${sanitizer_flags})
add_link_options(-fsanitize=${BRAID_SANITIZE})

add_library(sanitizer_defaults STATIC ${PROJECT_SOURCE_DIR}/tests/sanitizers/defaults.cpp)
link_libraries("$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,sanitizer_defaults>>")

if(BRAID_SANITIZE STREQUAL thread)
  # Archer, which comes with LLVM's OpenMP, tells the sanitizer where parallel loops begin and end.
  find_library(BRAID_ARCHER archer_static REQUIRED)
  link_libraries("$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,${BRAID_ARCHER}>>")
endif()
