from types import SimpleNamespace

import pytest

from rowmill.engine.request import Request, Sampling
from rowmill.openai import ApiError
from rowmill.server.metrics import Metrics
from rowmill.server.orders import Orders


def opened(limit=100):
    sent = []
    service = SimpleNamespace(
        submit=lambda requests, _: sent.extend(requests), cancel=lambda _: None, workers=list
    )
    return Orders(service, metrics := Metrics(service), limit), sent, metrics


def test_the_requests_of_one_client_share_a_number():
    orders, sent, _ = opened()
    for client in (("host", ""), ("host", ""), ("host", "ann"), ("other", "")):
        with orders.place([Request(0, (1,))], 0.0, client):
            pass
    first, again, *others = (request.client for request in sent)
    assert first == again and len({first, *others}) == 3


def test_a_client_that_fills_the_queue_leaves_a_little_room_for_others():
    orders, _, _ = opened(limit=16)

    def place(client, n):
        return orders.place([Request(0, (1,), Sampling(n=n))], 0.0, (client,))

    def refused(client, n):
        with pytest.raises(ApiError, match="The server is full"), place(client, n):
            pass

    for _ in range(2):  # the second time shows that all was given back
        with place("greedy", 16):
            refused("greedy", 1)
            refused("other", 3)
            with place("other", 2):
                refused("third", 1)


def test_a_label_request_counts_a_sequence_for_each_label_of_several_tokens():
    orders, _, metrics = opened()
    for labels, count in ((((1,), (2,)), 1), (((1, 5), (2, 5), (3, 5), (4,)), 3)):
        with orders.place([Request(0, (1,), labels=labels)], 0.0):
            assert f"\nrowmill_in_flight_sequences {count}.0".encode() in metrics.text()
