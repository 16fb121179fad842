"""The version of each format that is written. Each rises on its own, and every older version stays readable."""

RECORD_FORMAT = 2
"""The text that an engine stores for a step."""
PACKING_FORMAT = 1
"""The wrapping of a compressed record."""
ENVELOPE_FORMAT = 1
"""The reserved key in the metadata of an envelope on the wire."""
EXACT_VALUE_FORMAT = 1
"""The wrapping of an event or an output that JavaScript would alter."""
SEALED_FORMAT = 1
"""Encrypted text."""
