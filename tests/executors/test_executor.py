import pickle

from rowmill.executors.executor import Events, Failure, Outcome


def test_outcomes_travel_without_their_class_and_arrive_with_it():
    plain = Events([], [(7, Outcome("{}", 1, 2, 3)), (4, Outcome("[]"))])
    mixed = Events([], [*plain.answers, (5, Failure("lost"))])
    assert b"Outcome" not in pickle.dumps(plain)
    for events in (plain, mixed, Events()):
        arrived = pickle.loads(pickle.dumps(events))
        assert arrived == events
        assert [type(a) for _, a in arrived.answers] == [type(a) for _, a in events.answers]
