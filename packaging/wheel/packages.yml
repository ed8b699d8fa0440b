  # What building a wheel needs beside environment.yml, to which these lines are added.
  - sysroot_linux-64=2.28 # The glibc of PyTorch's own wheels.
  - libcurl<8.20 # HDF5 links it, and later ones would bring all of ICU into the wheel.
  - patchelf
  - pip
  - python-build=1
  - scikit-build-core=1
