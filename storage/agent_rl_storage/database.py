"""Opens a store's database, keeps its schema current, and hands out transactions."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from agent_rl_proto.errors import RunStopped, UserError

SCHEMA_REVISION = "0001"
_FILE_IN_A_FOLDER = "replay.db"
_VERSION_TABLE = "agent_rl_version"
_LOCK_WAIT_S = 120
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_READING_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list"}

Row = dict[str, Any]


class Database:
    """A SQLite file, a folder holding one, or a SQLAlchemy URL. Safe to share between threads and processes."""

    def __init__(self, location: str | Path, *, create: bool = False) -> None:
        try:
            url = sa.make_url(str(location)) if "://" in str(location) else _file_url(location)
            self.name = url.database or "" if url.get_backend_name() == "sqlite" else url.render_as_string()
            self._engine = (
                self._open_sqlite(url, create) if url.get_backend_name() == "sqlite" else sa.create_engine(url)
            )
        except (sa.exc.ArgumentError, ImportError, OSError) as error:
            raise UserError(f"The store cannot be opened: {error}") from None
        try:
            self._check_schema(create)
        except BaseException as error:
            self.close()
            if isinstance(error, sa.exc.DBAPIError):
                raise UserError(f"{self.name} cannot be opened as a replay store: {error.orig}") from None
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.execution_options(writes=True).begin() as connection:
                yield connection
        except sa.exc.OperationalError as error:
            raise RunStopped(f"{self.name} could not be written: {error.orig}") from None

    def query(self, statement: str) -> tuple[list[str], list[tuple[Any, ...]]]:
        """Column names and rows for a user's SQL, which is not allowed to change anything."""
        with self._engine.connect() as connection:
            connection.begin()
            driver = connection.connection.driver_connection
            if isinstance(driver, sqlite3.Connection):
                driver.set_authorizer(_allow_reads)
            else:
                connection.exec_driver_sql("SET TRANSACTION READ ONLY")
            try:
                result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
                return (list(result.keys()), [tuple(row) for row in result]) if result.returns_rows else ([], [])
            except sa.exc.DBAPIError as error:
                cause = "only statements that read are allowed" if "authoriz" in str(error.orig) else error.orig
                raise UserError(f"The query failed: {cause}") from None
            finally:
                connection.invalidate()

    def _open_sqlite(self, url: sa.URL, create: bool) -> sa.Engine:
        if url.database in (None, "", ":memory:"):
            raise UserError("A SQLite store must be a file.")
        path = Path(self.name)
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.is_file():
            raise UserError(f"{path}: no such store.")
        engine = sa.create_engine(url, connect_args={"timeout": _LOCK_WAIT_S, "isolation_level": None})
        sa.event.listen(engine, "connect", _configure_sqlite)
        sa.event.listen(engine, "begin", _begin_sqlite)
        return engine

    def _check_schema(self, create: bool) -> None:
        with self.reading() as connection:
            tables = sa.inspect(connection).get_table_names()
            revision = None
            if _VERSION_TABLE in tables:
                revision = connection.scalar(sa.text(f"SELECT version_num FROM {_VERSION_TABLE}"))
        if revision is None and (tables or not create):
            raise UserError(f"{self.name} is not a replay store.")
        if revision is not None and revision > SCHEMA_REVISION:
            raise UserError(f"{self.name} was written by a newer agent-rl (schema {revision}). Upgrade to open it.")
        if revision != SCHEMA_REVISION:
            self._migrate()
        if create and self._engine.dialect.name == "sqlite":
            # The mode is kept in the file. If it is locked, another process is setting it at this moment.
            with closing(self._engine.raw_connection()) as raw, suppress(sqlite3.OperationalError):
                raw.cursor().execute("PRAGMA journal_mode = WAL")

    def _migrate(self) -> None:
        from alembic import command, config  # Slow to import, and needed once a store.

        settings = config.Config()
        settings.set_main_option("script_location", "agent_rl_storage:migrations")
        with self.writing() as connection:
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")


def insert(connection: sa.Connection, table: sa.Table, rows: Sequence[Row], *, update: Sequence[str] = ()) -> None:
    """Insert rows. Where one exists already, change only the columns in `update`."""
    if not rows:
        return
    statement = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    if update:
        changes = {name: statement.excluded[name] for name in update}
        connection.execute(statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes), rows)
    else:
        connection.execute(statement.on_conflict_do_nothing(), rows)


def in_batches(ids: Sequence[str], size: int = 500) -> Iterator[Sequence[str]]:
    """Slices small enough for an SQL `IN` list."""
    return (ids[start : start + size] for start in range(0, len(ids), size))


def _file_url(path: str | Path) -> sa.URL:
    path = Path(path).expanduser()
    return sa.URL.create("sqlite", database=str(path / _FILE_IN_A_FOLDER if path.is_dir() else path))


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    # With a write-ahead log this survives any crash of the process; a power cut may cost the last commits.
    connection.execute("PRAGMA synchronous = NORMAL")


def _begin_sqlite(connection: sa.Connection) -> None:
    # A writer takes its lock at the start: SQLite waits for that, but fails at once on a later upgrade.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def _allow_reads(action: int, subject: str | None, *_: str | None) -> int:
    allowed = action in _READS or (action == sqlite3.SQLITE_PRAGMA and subject in _READING_PRAGMAS)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY
