# The pytest cases in this folder drive the library through these two programs.
add_library(text_driver_code OBJECT text_driver.cpp)
target_link_libraries(text_driver_code PUBLIC braid_corpus nlohmann_json::nlohmann_json)
target_compile_options(text_driver_code PRIVATE -O1)
braid_warnings(text_driver_code)

add_executable(text_driver)
target_link_libraries(text_driver PRIVATE text_driver_code)

# As in a build without PCRE2, utf8proc and SentencePiece: the linker takes these in place of the library's.
set(text ${PROJECT_SOURCE_DIR}/data/tokenizers)
add_executable(text_driver_bare ${text}/characters/pattern_absent.cpp ${text}/characters/unicode_absent.cpp
               ${text}/sentence_piece_absent.cpp)
target_link_libraries(text_driver_bare PRIVATE text_driver_code)
braid_warnings(text_driver_bare)

# scripts/fuzz links these with libFuzzer. Here they are only kept compiling.
add_library(text_fuzz_targets OBJECT ../fuzz/chat_template.cpp ../fuzz/tokenizer.cpp)
target_link_libraries(text_fuzz_targets PRIVATE braid_text nlohmann_json::nlohmann_json)
target_compile_options(text_fuzz_targets PRIVATE -O0)
