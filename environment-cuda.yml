# Everything that building and running Braid on NVIDIA GPUs needs. `scripts/env --cuda` installs it on first
# use. CUDA 12 serves V100s and drivers from 525 on. For newer ones, that script puts 13.0 in its place.
name: braid-cuda
channels:
  - conda-forge
dependencies:
  # Build
  - gxx_linux-64 14.*
  - cmake 4.*
  - ninja 1.*
  - ccache 4.*
  - cuda-version 12.9.*
  - cuda-nvcc
  - cuda-cuobjdump
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  # Tensors and transfers
  - libtorch 2.10.* cuda129_mkl*
  - nccl 2.*
  - openmpi 5.0.*
  - ucx 1.*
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
  # For scripts/gpu-check
  - gtest 1.*
  - python 3.13.*
  - pytorch 2.10.* cuda129_mkl*
