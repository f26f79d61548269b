# Everything that building and running Braid needs. scripts/env installs it on first use.
name: braid
channels:
  - conda-forge
dependencies:
  # Build
  - gxx_linux-64 15.*
  - cmake 4.*
  - ninja 1.*
  - ccache 4.*
  # Tensors and transfers
  - libtorch 2.14.* cpu_mkl*
  - onednn 3.13.* omp*
  - openmpi 5.0.*
  - ucx 1.22.*
  # The agents' connections, their proof of the token, etcd's client, and downloads
  - asio 1.36.*
  - openssl 3.*
  - libcurl 8.*
  # Files, command line and output
  - tomlplusplus 3.*
  - cli11 2.*
  - nlohmann_json 3.*
  - fmt 12.*
  - xxhash 0.8.*
  - simdutf 8.*
  # Parquet, Arrow, CSV and compressed data
  - libarrow >=24
  - libparquet >=24
  # Object storage
  - aws-sdk-cpp 1.11.*
  - aws-crt-cpp
  # Tokenizers
  - pcre2 10.*
  - libutf8proc 2.*
  - libsentencepiece 0.2.*
  # Tests, references and benchmarks
  - gtest 1.*
  - python 3.13.*
  - pytorch 2.14.* cpu_mkl*
  - transformers 5.*
  - safetensors
  - pytest
  # Lint
  - clang-tools 22.*
  - clang-format 22.*
  - clang-22 # for the fuzzers, and the built-in headers that clang-tidy reads
  - ruff 0.16.*
  - pip
  - pip:
      - mypy==2.*
      - sentencepiece==0.2.* # a reference for tests
