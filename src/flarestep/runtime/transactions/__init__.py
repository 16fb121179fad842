"""Transactions that a store shares with an application: their ports, and the libraries that they come from."""
