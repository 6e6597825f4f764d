"""Change events, written from the published descriptions of their producers."""

import json
from typing import Any

Row = dict[str, Any]


def lines(*events: Row) -> str:
    return "".join(json.dumps(event) + "\n" for event in events)


def debezium(table: str, position: int, before: Row | None, after: Row | None) -> Row:
    """An event of MySQL's, with no schema."""
    source = {"connector": "mysql", "db": "shop", "table": table}
    source_at = source | {"file": "binlog.000001", "pos": position, "row": 0}
    operation = "u" if before and after else "c" if after else "d"
    return {"before": before, "after": after, "source": source_at, "op": operation}


def wal2json(table: str, position: int, action: str = "I", **values: tuple[str, Any]) -> Row:
    """A row of format 2. Each value is its type and itself, and the first is the key."""
    columns = [{"name": name, "type": of, "value": it} for name, (of, it) in values.items()]
    images = {"identity": columns[:1]} if action == "D" else {"columns": columns}
    key = [{"name": columns[0]["name"], "type": columns[0]["type"]}]
    return {
        "action": action,
        "lsn": f"0/{position:X}",
        "schema": "shop",
        "table": table,
        "pk": key,
    } | images


def canal(table: str, kind: str, types: Row, data: list[Row], **others: Any) -> Row:
    message = {"data": data, "database": "shop", "es": 1736937000000, "id": 1, "isDdl": False}
    described = {"mysqlType": types, "old": None, "pkNames": ["id"], "sql": "", "table": table}
    return message | described | {"ts": 1736937000123, "type": kind} | others


def maxwell(table: str, kind: str, data: Row, **others: Any) -> Row:
    head = {"database": "shop", "table": table, "type": kind, "ts": 1736937000, "xid": 7}
    return head | {"commit": True, "data": data} | others
