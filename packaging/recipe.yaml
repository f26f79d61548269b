# The conda package, for CPUs: the program, the Python package, and the library for your own models.
#
#   rattler-build build --recipe packaging --channel conda-forge --output-dir build-conda
package:
  name: braid
  version: 0.1.0

source:
  path: ..

build:
  script:
    - cmake -G Ninja -B build ${CMAKE_ARGS} -DCMAKE_BUILD_TYPE=Release -DBRAID_BUILD_TESTS=OFF
      -DCMAKE_REQUIRE_FIND_PACKAGE_{MPI,ucx,dnnl,Parquet}=ON
    - cmake --build build --parallel ${CPU_COUNT}
    - cmake --install build
    - $PYTHON -m pip install . --no-deps --no-build-isolation

requirements:
  build:
    - ${{ compiler('cxx') }}
    - ${{ stdlib('c') }}
    - cmake 4.*
    - ninja
  host:
    - libtorch 2.14.* cpu_mkl*
    - onednn 3.13.* omp*
    - openmpi 5.0.*
    - ucx 1.22.*
    - asio 1.36.*
    - openssl 3.*
    - libcurl 8.*
    - tomlplusplus 3.*
    - cli11 2.*
    - nlohmann_json 3.*
    - fmt 12.*
    - xxhash 0.8.*
    - simdutf 8.*
    - libarrow >=24
    - libparquet >=24
    - aws-sdk-cpp 1.11.*
    - aws-crt-cpp
    - pcre2 10.*
    - libutf8proc 2.*
    - libsentencepiece 0.2.*
    # The Python package
    - python 3.13.*
    - pip
    - setuptools >=77
  run:
    - python
    - pytorch 2.14.* cpu_mkl*
    - numpy
    - safetensors
    - libtorch * cpu_mkl*
    - onednn * omp*
  run_constraints:
    - transformers >=5 # For `python -m braid import`.
  ignore_run_exports:
    by_name: [xxhash] # Only its header is used.

tests:
  - python:
      imports: [braid.training, braid.data.server]
      pip_check: false
  - script:
      - braid --version | grep etcd
      - braid --version | grep 'AWS SDK'
      - UCX_TLS=sm,self braid launch -n 2 train examples/demo/job.toml --set train.steps=20
    files:
      source: [examples/demo/job.toml, examples/demo/rope-walk.txt]

about:
  summary: A training engine that chooses its own parallel plan, and carries on as nodes come and go
  license: Apache-2.0
  license_file: LICENSE
