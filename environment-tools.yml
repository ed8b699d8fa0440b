# Tests, benchmarks and linters. `launch/test` creates it.
name: lockstep-tools
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - torchaudio=2.10
  - torchvision=0.25
  - clang-format=22
  - clang-tools=22
  - clang-22 # Has the built-in headers that clang-tidy needs.
  - compiler-rt22 # libFuzzer and the sanitizers' runtimes.
  - llvm-tools-22 # Names the lines in their reports.
  - diffusers=0.35
  - h5py=3
  - hypothesis=6
  - libopenblas=0.3.*=pthreads* # For the benchmarks' peers, where MKL is slow.
  - matplotlib-base=3
  - mypy=1.20
  - numpy=2
  - peft=0.18
  - pillow=12
  - pip
  - pysoundfile=0.14
  - pytest=9
  - pytest-xdist=3
  - python-build=1
  - python-xxhash=3
  - ruff=0.16
  - safetensors=0.8
  - scipy=1
  - setuptools=80 # TensorBoard imports pkg_resources, which later ones lack.
  - shellcheck=0.11
  - tensorboard=2.20
  - timm=1.0.27
  - transformers=5.17
