from agent_rl_storage import tables
from agent_rl_storage.statements import insert, update_rows


def run(number, **changes):
    return {"id": f"{number:04}", "settings": {"n": number}, "created_at": number, "offer": None} | changes


def test_rows_beyond_one_statement_are_inserted_kept_and_changed_as_asked(database):
    numbers = range(2500)
    with database.writing() as connection:
        insert(connection, tables.runs, [run(n) for n in numbers[:2000]])
        insert(connection, tables.runs, [run(0, created_at=-1)])
        insert(connection, tables.runs, [run(n, created_at=-1, settings=[n]) for n in numbers[1:]], update=["settings"])
        offers = [{"offer": "stale", "id": "0001"}, *({"offer": {"é": n}, "id": f"{n:04}"} for n in numbers[1:])]
        update_rows(connection, tables.runs, offers, by=["id"])
    with database.reading() as connection:
        stored = [row._asdict() for row in connection.execute(tables.runs.select().order_by("id"))]
    changed = [run(n, settings=[n], offer={"é": n}, created_at=n if n < 2000 else -1) for n in numbers[1:]]
    assert stored == [run(0), *changed]
    assert database.query("SELECT id FROM runs WHERE offer IS NULL")[1] == [("0000",)]
