"""Self-hosting: the stores and the blob stores, for when a URL does not say enough."""

from typing import TYPE_CHECKING, Any

from flarestep.runtime._blob_stores import FolderBlobs, S3Blobs
from flarestep.runtime.stores.sql.sqlite._store import SQLiteStore

if TYPE_CHECKING:
    from flarestep.runtime.stores.redis._redis import RedisStore
    from flarestep.runtime.stores.sql.postgres._store import PostgresStore

__all__ = ["FolderBlobs", "PostgresStore", "RedisStore", "S3Blobs", "SQLiteStore"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "PostgresStore":
            from flarestep.runtime._open import postgres_store

            return postgres_store()
        if name != "RedisStore":
            raise AttributeError(f"module 'flarestep.runtime' has no attribute {name!r}")
        from flarestep.runtime.stores.redis._redis import RedisStore  # needs an extra

        return RedisStore
