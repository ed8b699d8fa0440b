"""Plain PyTorch classes that load what `lockstep export` writes, with `strict=True`."""
