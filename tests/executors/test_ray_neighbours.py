from rowmill.executors.ray_neighbours import Neighbours


def test_neighbours_are_those_on_the_same_node_that_have_yet_to_load():
    neighbours = Neighbours()
    for worker, node in {"a": "x", "b": "x", "c": "x", "d": "y", "unplaced": None}.items():
        neighbours.note(worker, node)
    neighbours.forget("c")
    assert [neighbours.beside(worker, patience=0) for worker in "abcd"] == [1, 1, 0, 0]
