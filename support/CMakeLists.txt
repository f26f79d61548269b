braid_library(support
  SOURCES affinity.cpp checksum.cpp crash.cpp encoding.cpp files.cpp health.cpp machine.cpp nccl_settings.cpp
          privacy.cpp rank_names.cpp signals.cpp terminal.cpp text.cpp units.cpp vitals.cpp
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE simdutf::simdutf xxhash_header)
