"""The transitions that SQL stores share. They use no SQL that only one database has.

Each reads and then writes, so it needs its rows to itself. A database's own folder sees to that, and holds what
differs: the schema, finding runs to lease, and announcements.
"""
