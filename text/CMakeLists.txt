braid_library(text
  SOURCES added_tokens.cpp assembly.cpp bytes.cpp json.cpp open.cpp settings.cpp vocabulary_files.cpp
          characters/character_map.cpp characters/utf8.cpp
          chat/answers.cpp chat/chat.cpp chat/renderer.cpp chat/token_places.cpp
          jinja/filters.cpp jinja/from_json.cpp jinja/interpreter.cpp jinja/lexer.cpp jinja/methods.cpp jinja/operators.cpp
          jinja/parse_expressions.cpp jinja/parse_statements.cpp jinja/value.cpp jinja/writer.cpp
          pipeline/bpe.cpp pipeline/decoders.cpp pipeline/matcher.cpp pipeline/normalizers.cpp
          pipeline/pipeline.cpp pipeline/pre_tokenizers.cpp pipeline/precompiled.cpp pipeline/trie.cpp
          pipeline/unigram.cpp pipeline/vocabulary.cpp pipeline/word_piece.cpp
  PUBLIC braid_support
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf)
target_compile_options(braid_text PRIVATE $<$<CONFIG:Release>:-O2>)

function(braid_text_back_end library source)
  if(${library}_FOUND)
    braid_separate_sources(braid_text ${source}.cpp)
    target_link_libraries(braid_text PRIVATE ${library}::${library})
  else()
    braid_separate_sources(braid_text ${source}_absent.cpp)
  endif()
endfunction()
braid_text_back_end(pcre2 characters/pattern)
braid_text_back_end(utf8proc characters/unicode)
braid_text_back_end(sentencepiece sentence_piece)
