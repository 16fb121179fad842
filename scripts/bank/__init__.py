"""Moves money between accounts with `ctx.transaction` through faults, and checks every balance."""
