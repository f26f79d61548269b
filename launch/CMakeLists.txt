braid_library(launch
  SOURCES channel.cpp launcher.cpp rank.cpp
  PUBLIC braid_runtime)

add_executable(braid main.cpp)
target_link_libraries(braid PRIVATE braid_launch CLI11::CLI11)
target_compile_definitions(braid PRIVATE BRAID_VERSION="${PROJECT_VERSION}")
braid_warnings(braid)
