from types import SimpleNamespace

import pytest

from rowmill.engine.request import Request, Sampling
from rowmill.openai import ApiError
from rowmill.server.admission import Admission, ClientKey
from rowmill.server.metrics import Metrics


def opened(limit=100):
    sent = []
    service = SimpleNamespace(
        submit=lambda requests, _: sent.extend(requests), cancel=lambda _: None, workers=list
    )
    return Admission(service, metrics := Metrics(service), limit), sent, metrics


def test_the_requests_of_one_client_share_a_number():
    admission, sent, _ = opened()
    for client in (("host", ""), ("host", ""), ("host", "ann"), ("other", "")):
        with admission.admit([Request(0, (1,))], 0.0, ClientKey(*client)):
            pass
    first, again, *others = (request.client for request in sent)
    assert first == again and len({first, *others}) == 3


def test_a_client_that_fills_the_queue_leaves_a_little_room_for_others():
    admission, _, _ = opened(limit=16)

    def admit(client, n):
        return admission.admit([Request(0, (1,), Sampling(n=n))], 0.0, ClientKey(client))

    def refused(client, n):
        with pytest.raises(ApiError, match="The server is full"), admit(client, n):
            pass

    for _ in range(2):  # the second time shows that all was given back
        with admit("greedy", 16):
            refused("greedy", 1)
            refused("other", 3)
            with admit("other", 2):
                refused("third", 1)


def test_a_label_request_counts_a_sequence_for_each_label_of_several_tokens():
    admission, _, metrics = opened()
    for labels, count in ((((1,), (2,)), 1), (((1, 5), (2, 5), (3, 5), (4,)), 3)):
        with admission.admit([Request(0, (1,), labels=labels)], 0.0, ClientKey("host")):
            assert f"\nrowmill_in_flight_sequences {count}.0".encode() in metrics.text()


def test_too_many_labels_are_named_as_a_cause_of_too_many_sequences():
    admission, _, _ = opened(limit=2)
    request = Request(0, (1,), labels=((1, 5), (2, 5), (3, 5)))
    with (
        pytest.raises(ApiError, match=r"needs 3 sequences.*labels"),
        admission.admit([request], 0.0, ClientKey("host")),
    ):
        pass
