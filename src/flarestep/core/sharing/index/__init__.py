"""The index of runs in SQL, as the SQLite store and the Durable Object both keep it."""
