"""One module a benchmark: `bench/run a-b` calls `a_b.run(context)`, which returns a `Result`."""
