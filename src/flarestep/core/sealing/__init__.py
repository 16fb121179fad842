"""Encryption at rest: the keys, the cipher, and what every backend seals alike. It is loaded only if there are keys."""
