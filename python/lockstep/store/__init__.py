"""Reads the stores that `lockstep pack` writes; docs/packing.md describes them."""

from lockstep.store.dataset import StoreDataset

__all__ = ["StoreDataset"]
