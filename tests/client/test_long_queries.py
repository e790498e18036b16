"""A listing for thousands of names goes in several requests, and reads as one."""

from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from hasched.client.jobs import matching

ROWS = [{"id": id_, "user": f"user.{id_ * 37 % 2500}"} for id_ in range(1, 300)]


def listing(transport, query):
    assert len(urlencode(query, doseq=True)) < 4000
    rows = [row for row in ROWS if row["user"] in query["user"]]
    return {"jobs": (rows[::-1] if query["order"] == "desc" else rows)[: query["limit"]], "next": None}


@pytest.mark.parametrize(("order", "limit"), [("asc", None), ("desc", 7)])
def test_rows_come_once_and_in_order(order, limit):
    users = [f"user.{number}" for number in range(2000)] * 2
    rows = matching(None, {"user": users, "order": order}, limit, SimpleNamespace(call=listing))
    expected = [row for row in ROWS if row["user"] in users]
    assert list(rows) == (expected[::-1] if order == "desc" else expected)[:limit]
