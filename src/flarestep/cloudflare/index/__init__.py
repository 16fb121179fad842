"""The index of runs, as runs and clients use it. Its shards are objects of the coordinator."""
