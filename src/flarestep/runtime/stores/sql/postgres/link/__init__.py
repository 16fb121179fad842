"""Connections to Postgres, and who waits on them: an event loop, a thread or a listener."""
