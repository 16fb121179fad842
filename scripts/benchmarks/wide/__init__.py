"""Each feature through each interface, at a usual size and ten times that, with small and large values."""

from scripts.benchmarks.wide._tables import tables

__all__ = ["tables"]
