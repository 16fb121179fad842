"""Encryption at rest for every store, as a wrapper around the port. It is loaded only if there are keys."""
