# What the presets `asan` and `tsan` add to every program. They use Clang, as GCC takes up to six times as long
# over the kernels, and its two runtimes cannot share a report file.
if(NOT BRAID_SANITIZE)
  return()
endif()

add_compile_options(-fsanitize=${BRAID_SANITIZE} -fno-omit-frame-pointer)
# LibTorch names its templates as GCC does.
add_compile_options(-fclang-abi-compat=17)
add_link_options(-fsanitize=${BRAID_SANITIZE})

add_library(sanitizer_defaults STATIC ${PROJECT_SOURCE_DIR}/tests/sanitizers/defaults.cpp)
link_libraries("$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,sanitizer_defaults>>")
