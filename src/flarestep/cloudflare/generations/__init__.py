"""Runs that outlive an instance. Each generation is an instance, and the run's cell knows which, and holds its events.

The coordinator gives a generation one event of a type at a time, with a *receipt*, and the generation says which it has
taken. So whatever the engine still buffers when an instance ends is also in the cell, and goes to the next.
"""
