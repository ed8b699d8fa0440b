# What builds and runs the CPU flavour. `launch/setup` creates it.
name: lockstep
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.10.0=cpu_mkl*
  - gxx_linux-64=14
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  - pkg-config=0.29
  - openmpi=5.0
  - hdf5=1.14.*=nompi*
  - tomlplusplus=3.3
  - gtest=1.17
  - gmock=1.17
  - rapidcheck=2023.4.13
  - cli11=2
  - fmt=12
  - nlohmann_json=3.12
  - xxhash=0.8
  - libsndfile=1.2
  - libflac=1.5
  - libogg=1.3
  - mpg123=1.33
  - soxr=0.1.3
  - libjpeg-turbo=3
  - libpng=1.6
  - libwebp-base=1.6
  - libtiff=4
  - zlib=1.3
  - libzip=1
  - libarchive=3
  - libcrc32c=1.1
  - libiconv=1
  - libutf8proc=2
  - mkl-devel=2025.3
  # For the scripts in data/. Training never needs Python.
  - python=3.12
  - numpy=2
