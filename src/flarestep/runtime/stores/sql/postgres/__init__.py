"""The store in Postgres. `link/` reaches the server, and the rest says what to ask of it."""
