"""A model of how much of the all-reduce time a backward pass leaves unhidden."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Bucket:
    size: int  # Bytes.
    full: float  # When it is ready to send, as a share of the backward pass.


@dataclass(frozen=True)
class Link:
    rate: float  # Bytes a second that a rank can send while it receives as many.
    hop: float = 0  # Seconds from one rank to the next.


def buckets_of(steps: Sequence[dict[str, Any]]) -> list[Bucket]:
    """The buckets in lines of a LOCKSTEP_BUCKET_LOG that have one arrangement."""
    return [
        Bucket(
            bucket["bytes"],
            statistics.median(step["buckets"][i]["full"] / step["backward"] for step in steps),
        )
        for i, bucket in enumerate(steps[0]["buckets"])
    ]


def all_reduce_seconds(size: float, ranks: int, link: Link) -> float:
    """Up and down a tree for the latency, and the least traffic that an all-reduce can have."""
    return 2 * math.ceil(math.log2(ranks)) * link.hop + 2 * (ranks - 1) / ranks * size / link.rate


def exposed_seconds(buckets: Sequence[Bucket], backward: float, ranks: int, link: Link) -> float:
    """How long after the backward pass the last all-reduce ends. They use the link in turn."""
    free = 0.0
    for bucket in buckets:
        free = max(free, bucket.full * backward) + all_reduce_seconds(bucket.size, ranks, link)
    return max(free - backward, 0)
