"""Postgres as the application's database too: transactions that steps are lent, and those that a client joins."""
