braid_library(launch
  SOURCES channel.cpp launcher.cpp rank.cpp
  PUBLIC braid_runtime)

add_library(braid_main OBJECT main.cpp)
target_link_libraries(braid_main PUBLIC braid_launch CLI11::CLI11)
target_compile_definitions(braid_main PRIVATE BRAID_VERSION="${PROJECT_VERSION}")
braid_warnings(braid_main)

add_executable(braid)
target_link_libraries(braid PRIVATE braid_main)
if(ucx_FOUND)
  target_sources(braid PRIVATE early_start.cpp)
  braid_warnings(braid)
endif()
