"""Statements that take a whole set of calls at once. Their first two parameters are the namespace and a fixed time."""

from collections.abc import Sequence
from typing import Any

from flarestep.runtime.stores.sql.postgres.link._dialect import Query, json_rows

NOW = "coalesce(?2, floor(date_part('epoch', statement_timestamp()) * 1000)::bigint)"


class SetStatement:
    """In the SQL, `GIVEN` stands for a relation of these columns, and of `n`, which counts its rows from 1."""

    def __init__(self, columns: str, sql: str, for_one: str | None = None) -> None:
        typed = [column.split() for column in columns.split(",")]
        one = ", ".join(f"?{index + 3}::{kind} AS {name}" for index, (name, kind) in enumerate(typed))
        each = ", ".join(f"(value ->> {index})::{kind} AS {name}" for index, (name, kind) in enumerate(typed))
        rows = "jsonb_array_elements(?3::jsonb) WITH ORDINALITY AS listed (value, n)"
        self._for_one = (for_one or sql).replace("GIVEN", f"(SELECT 1 AS n, {one}) AS given")
        self._for_many = sql.replace("GIVEN", f"(SELECT n, {each} FROM {rows}) AS given")

    def of(self, namespace: str, fixed_time: int | None, rows: Sequence[Sequence[Any]]) -> Query:
        if len(rows) == 1:
            return self._for_one, (namespace, fixed_time, *rows[0])
        return self._for_many, (namespace, fixed_time, json_rows(rows))
