"""What the benchmarks share. `bench/run` starts `__main__`."""
