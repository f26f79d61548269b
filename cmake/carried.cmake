# The small dependencies, from the sources that scripts/carry has put in BRAID_CARRIED.
if(NOT EXISTS ${BRAID_CARRIED}/include/fmt/format.h)
  message(FATAL_ERROR "${BRAID_CARRIED} is not what scripts/carry makes; run that where there is a network")
endif()

foreach(name fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus CLI11::CLI11)
  add_library(${name} INTERFACE IMPORTED)
  target_include_directories(${name} INTERFACE ${BRAID_CARRIED}/include)
endforeach()
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)

add_library(carried_gtest STATIC EXCLUDE_FROM_ALL ${BRAID_CARRIED}/googletest/src/gtest-all.cc)
target_include_directories(carried_gtest SYSTEM PUBLIC ${BRAID_CARRIED}/googletest/include
                           PRIVATE ${BRAID_CARRIED}/googletest)
target_compile_options(carried_gtest PRIVATE -O0)
add_library(GTest::gtest ALIAS carried_gtest)
