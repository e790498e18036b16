"""Choosing cores, on hosts larger than the one that runs the tests."""

from hypothesis import given
from hypothesis import strategies as st

from hasched.worker.keeper.process.cores import Binding, CoreTable, translate

TWO_NODES = {core: core // 4 for core in range(8)}


def place(table, key, count, **fields):
    table.add(key, binding := Binding(count, **fields))
    return binding.cores


def test_a_job_takes_the_fullest_node_that_has_room_and_spans_nodes_only_if_it_must():
    table = CoreTable(TWO_NODES)
    assert [place(table, "a", 2), place(table, "b", 3), place(table, "c", 1)] == [(6, 7), (1, 2, 3), (0,)]
    table.remove("b")
    assert place(table, "d", 4) == (1, 2, 3, 5)


def test_a_job_is_bound_near_its_gpus():
    assert place(CoreTable(TWO_NODES), "a", 2, near=frozenset({0})) == (2, 3)


def test_another_workers_cores_are_taken_last():
    table = CoreTable(TWO_NODES, lambda _: {2, 3, 4, 5, 6, 7})
    assert [place(table, "a", 2), place(table, "b", 1)] == [(0, 1), (7,)]


def test_tasks_keep_like_parts_when_their_job_moves():
    old, new = (0, 1, 2, 3), (2, 3, 6, 7)
    assert [translate(part, old, new) for part in ({0, 1}, {2, 3}, old, {5})] == [{6, 7}, {2, 3}, {*new}, {*new}]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4), st.booleans()), max_size=30))
def test_no_core_is_shared_while_there_are_enough(changes):
    table, running, told = CoreTable(TWO_NODES), {}, {}
    for key, count, named in changes:
        unnamed = sorted(TWO_NODES.keys() - {core for each in running.values() if each.named for core in each.cores})
        if running.pop(key, None):
            moved = table.remove(key)
        elif count <= len(unnamed):
            running[key] = Binding(count, tuple(unnamed[:count]) if named else (), named)
            moved = [key, *table.add(key, running[key])]
        else:
            continue
        told |= {each: running[each].cores for each in moved}
        assert all(told[key] == each.cores and len(each.cores) == each.count for key, each in running.items())
        cores = [core for each in running.values() for core in each.cores]
        assert len(set(cores)) == len(cores) or len(cores) > len(TWO_NODES)
