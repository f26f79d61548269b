# Tokenizers and chat templates. No LibTorch.
braid_library(text
  FOLDERS tokenizers tokenizers/characters tokenizers/pipeline chat chat/jinja
  EXCEPT characters/pattern characters/unicode sentence_piece
  PUBLIC braid_support
  PRIVATE nlohmann_json::nlohmann_json simdutf::simdutf)
target_compile_options(braid_text PRIVATE $<$<CONFIG:Release>:-O2>)
braid_back_end(braid_text tokenizers/characters/pattern pcre2_FOUND pcre2::pcre2)
braid_back_end(braid_text tokenizers/characters/unicode utf8proc_FOUND utf8proc::utf8proc)
braid_back_end(braid_text tokenizers/sentence_piece sentencepiece_FOUND sentencepiece::sentencepiece)

# Data files and the token cache. No LibTorch.
set(arrow_sources arrow_values.cpp csv_reader.cpp decompress.cpp table_readers.cpp)
list(TRANSFORM arrow_sources PREPEND readers/records/)
braid_library(corpus
  FOLDERS corpus readers readers/records
  EXCEPT ${arrow_sources}
  PUBLIC braid_text braid_support
  PRIVATE asio_header nlohmann_json::nlohmann_json)
target_compile_options(braid_corpus PRIVATE $<$<CONFIG:Release>:-O2>)
if(Parquet_FOUND)
  braid_separate_sources(braid_corpus ${arrow_sources})
  target_link_libraries(braid_corpus PRIVATE Arrow::arrow_shared Parquet::parquet_shared)
else()
  braid_separate_sources(braid_corpus readers/records/arrow_absent.cpp)
endif()

# Datasets and the data loader. Only images have a loop that is worth optimizing.
braid_library(data
  FOLDERS . datasets python
  PUBLIC braid_corpus braid_parallel
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_options(braid_data PRIVATE -O1)
set_source_files_properties(datasets/images.cpp PROPERTIES COMPILE_OPTIONS -O3)
