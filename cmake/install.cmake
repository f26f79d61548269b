# What other projects see: the target Braid::Braid, through FetchContent or through `cmake --install`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(api_headers
  kernels/norm_options.h cli/braid.h cli/custom_main.h support/options.h data/datasets/task.h
  parallel/nn/block.h parallel/nn/model.h parallel/plan/axis.h parallel/plan/lengths.h parallel/plan/spec.h
  parallel/nn/layers/attention.h parallel/nn/layers/image.h parallel/nn/layers/linear.h parallel/nn/layers/loss.h
  parallel/nn/layers/mlp.h parallel/nn/layers/pointwise.h parallel/nn/layers/transformer.h
  parallel/nn/layers/vocabulary.h parallel/nn/layers/experts.h parallel/nn/layers/head_norm.h parallel/nn/layers/rotary.h
  data/datasets/custom_data.h data/datasets/dataset.h support/precision.h support/random.h support/range.h)
set(include_folder ${CMAKE_INSTALL_INCLUDEDIR}/braid)
# The build folder has links to the same headers, so a program that compiles there compiles when installed.
set(api_folder ${PROJECT_BINARY_DIR}/api)
foreach(header ${api_headers})
  string(REPLACE cli/braid.h braid.h place ${header})
  cmake_path(GET place PARENT_PATH folder)
  install(FILES ${header} DESTINATION ${include_folder}/${folder})
  file(MAKE_DIRECTORY ${api_folder}/braid/${folder})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${header} ${api_folder}/braid/${place} SYMBOLIC)
endforeach()
target_include_directories(braid_library SYSTEM INTERFACE "$<BUILD_INTERFACE:${api_folder};${api_folder}/braid>")
add_library(Braid::Braid ALIAS braid_library)

set_target_properties(braid braid_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
# The link path leaves out a LibTorch that lies within the project, and the libraries beside a wheel.
set_property(TARGET braid braid_library APPEND PROPERTY INSTALL_RPATH ${CMAKE_BUILD_RPATH} ${TORCH_INSTALL_PREFIX}/lib)
# The library finds its own dependencies when it is loaded. A linker with a sysroot, such as conda's, would not.
target_link_options(braid_library INTERFACE LINKER:--allow-shlib-undefined ${standard_library_first})
install(TARGETS braid)
install(TARGETS braid_library EXPORT Braid INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${include_folder})

# The program finds the workers of Python datasets here, whichever interpreter runs them.
install(DIRECTORY python/braid DESTINATION share/braid/python PATTERN __pycache__ EXCLUDE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/braid)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/share/braid/python SYMBOLIC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Braid)
install(EXPORT Braid NAMESPACE Braid:: FILE BraidTargets.cmake DESTINATION ${package_folder})
configure_file(cmake/BraidConfig.cmake.in BraidConfig.cmake @ONLY)
write_basic_package_version_file(BraidConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/BraidConfig.cmake ${PROJECT_BINARY_DIR}/BraidConfigVersion.cmake
        DESTINATION ${package_folder})
