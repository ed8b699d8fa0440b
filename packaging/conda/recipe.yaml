# rattler-build build --recipe packaging/conda                          The CPU flavour.
# rattler-build build --recipe packaging/conda --variant flavour=cuda   Never built so far.
context:
  version: 0.1.0
  libtorch_build: ${{ "cuda130*" if flavour == "cuda" else "cpu_mkl*" }}

package:
  name: lockstep
  version: ${{ version }}

source:
  path: ../..

build:
  number: 0
  string: ${{ flavour }}_h${{ hash }}_0
  skip: not (linux and x86_64)
  script:
    file: build.sh
    env:
      FLAVOUR: ${{ flavour }}
      # Empty keeps the compiler's cache inside the build's own folder.
      LOCKSTEP_CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}

# The versions are those of environment.yml and environment-cuda.yml.
requirements:
  build:
    - ${{ compiler("c") }}
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake 4.*
    - ninja 1.*
    - ccache 4.*
    - mold 2.*
    - pkg-config 0.29.*
    - if: flavour == "cuda"
      then: cuda-nvcc 13.0.*
  host:
    - libtorch 2.10.0.* ${{ libtorch_build }}
    - mkl-devel 2025.3.*
    - openmpi 5.0.*
    - hdf5 1.14.* nompi*
    - tomlplusplus 3.3.*
    - cli11 2.*
    - fmt 12.*
    - nlohmann_json 3.12.*
    - xxhash 0.8.*
    - libsndfile 1.2.*
    - libflac 1.5.*
    - libogg 1.3.*
    - mpg123 1.33.*
    - soxr 0.1.3.*
    - libjpeg-turbo 3.*
    - libpng 1.6.*
    - libwebp-base 1.6.*
    - zlib 1.3.*
    - libzip 1.*
    - libarchive 3.*
    - libtiff 4.*
    - libutf8proc 2.*
    - libcrc32c 1.1.*
    - libiconv 1.*
    - llvm-openmp # LibTorch's OpenMP, which the program must share.
    - if: flavour == "cuda"
      then:
        - cuda-version 13.0.*
        - cuda-cudart-dev
        - cuda-nvrtc-dev
        - cuda-nvtx-dev
        - libcublas-dev
        - libcufft-dev
        - libcurand-dev
        - libcusolver-dev
        - libcusparse-dev
        - nccl 2.29.*
  # The other libraries add themselves here.
  run:
    - libtorch 2.10.0.* ${{ libtorch_build }}

tests:
  - package_contents:
      bin: [lockstep, lockstep-run]
      files:
        - include/lockstep/program.h
        - lib/cmake/lockstep/lockstepConfig.cmake
        - share/bash-completion/completions/lockstep
        - share/doc/lockstep/docs/installing.md
        - share/lockstep/slurm/train.sbatch
  - script:
      - test "$(lockstep --version)" = "lockstep ${{ version }}"
      - bash "$PREFIX/share/lockstep/smoke-test"

about:
  summary: Distributed training for audio and image models
  description: |
    Trains on any number of nodes from a TOML recipe, on LibTorch, MPI and NCCL. A run outlives
    wall-time cuts and a changed node count, and returns weights that PyTorch loads.
