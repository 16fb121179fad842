"""Finds the programs that the tests need, and installs those that are missing."""
