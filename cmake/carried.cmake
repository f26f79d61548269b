# The small dependencies, from what scripts/carry has put in BRAID_CARRIED.
if(NOT EXISTS ${BRAID_CARRIED}/include/fmt/format.h)
  message(FATAL_ERROR "${BRAID_CARRIED} is not what scripts/carry makes; run that where there is a network")
endif()

foreach(name fmt::fmt nlohmann_json::nlohmann_json tomlplusplus::tomlplusplus CLI11::CLI11)
  add_library(${name} INTERFACE IMPORTED)
  target_include_directories(${name} INTERFACE ${BRAID_CARRIED}/include)
endforeach()
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)

# The libraries for text, which may need a newer C++ library than the compiler's. That lies beside them.
list(PREPEND CMAKE_INCLUDE_PATH ${BRAID_CARRIED}/include)
list(PREPEND CMAKE_LIBRARY_PATH ${BRAID_CARRIED}/lib)
add_link_options(LINKER:--allow-shlib-undefined)

# Every system has OpenSSL 3's two libraries, but few have its headers, so only those are carried. libssl must come
# from the same release as libcrypto, and the pair is too large for the bundle.
find_library(CRYPTO_LIBRARY NAMES libcrypto.so.3 REQUIRED)
find_library(SSL_LIBRARY NAMES libssl.so.3 REQUIRED)
add_library(OpenSSL::Crypto INTERFACE IMPORTED)
target_include_directories(OpenSSL::Crypto INTERFACE ${BRAID_CARRIED}/include)
target_link_libraries(OpenSSL::Crypto INTERFACE ${CRYPTO_LIBRARY})
add_library(OpenSSL::SSL INTERFACE IMPORTED)
target_link_libraries(OpenSSL::SSL INTERFACE ${SSL_LIBRARY} OpenSSL::Crypto)

add_library(carried_gtest STATIC EXCLUDE_FROM_ALL ${BRAID_CARRIED}/googletest/src/gtest-all.cc)
target_include_directories(carried_gtest SYSTEM PUBLIC ${BRAID_CARRIED}/googletest/include
                           PRIVATE ${BRAID_CARRIED}/googletest)
target_compile_options(carried_gtest PRIVATE -O0)
add_library(GTest::gtest ALIAS carried_gtest)
