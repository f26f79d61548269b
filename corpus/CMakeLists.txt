braid_library(corpus
  SOURCES cache.cpp cifar.cpp claim.cpp content.cpp corpus.cpp cuts.cpp entry.cpp formats.cpp input_files.cpp
          megatron.cpp mistyped.cpp paths.cpp plain_text.cpp progress.cpp shards.cpp tally.cpp text_stream.cpp
          token_file.cpp utf8.cpp workers.cpp
          records/blocks.cpp records/examples.cpp records/fields.cpp records/json_reader.cpp records/messages.cpp
          records/open.cpp records/schemas.cpp
  PUBLIC braid_text braid_support
  PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(braid_corpus PRIVATE $<$<CONFIG:Release>:-O2>)

if(Parquet_FOUND)
  set(arrow_sources records/arrow_values.cpp records/csv_reader.cpp records/decompress.cpp records/table_readers.cpp)
  braid_separate_sources(braid_corpus ${arrow_sources})
  target_link_libraries(braid_corpus PRIVATE Arrow::arrow_shared Parquet::parquet_shared)
else()
  braid_separate_sources(braid_corpus records/arrow_absent.cpp)
endif()
