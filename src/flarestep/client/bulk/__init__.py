"""Retrying, cancelling, resuming and resolving the runs that a filter picks."""
