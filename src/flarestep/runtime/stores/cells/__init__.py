"""Cells on a server, where each read costs a round trip, and so requests are decided in batches."""
