"""The inspector's pages, and what their buttons do."""
