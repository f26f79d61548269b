add_executable(corpus_tests binary_test.cpp cache_test.cpp documents_test.cpp fixture.cpp labelled_test.cpp
               preferences_test.cpp records_test.cpp schemas_test.cpp text_test.cpp thread_pool_test.cpp)
target_compile_definitions(corpus_tests PRIVATE BRAID_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_include_directories(corpus_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(corpus_tests PRIVATE braid_corpus GTest::gtest_main)
target_compile_options(corpus_tests PRIVATE -O0)
braid_warnings(corpus_tests)
braid_join_sources(corpus_tests)
add_test(NAME corpus COMMAND corpus_tests)
# The death tests fork, which is safe only without the thread that Arrow's allocator would start.
set_tests_properties(corpus PROPERTIES TIMEOUT ${test_seconds} ENVIRONMENT JE_ARROW_MALLOC_CONF=background_thread:false)

# scripts/fuzz links these with libFuzzer. Here they are only kept compiling.
add_library(corpus_fuzz_targets OBJECT ../../fuzz/cifar.cpp ../../fuzz/megatron.cpp ../../fuzz/records.cpp
            ../../fuzz/token_file.cpp)
target_link_libraries(corpus_fuzz_targets PRIVATE braid_corpus)
target_compile_options(corpus_fuzz_targets PRIVATE -O0)
braid_warnings(corpus_fuzz_targets)
