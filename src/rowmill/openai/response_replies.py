"""The answer of /v1/responses: a list of items, or the events that build it up."""

from collections.abc import Sequence
from typing import Any

from rowmill.engine.request import Delta, Result
from rowmill.openai.failures import ApiError
from rowmill.openai.replies import Json, Reply, check_result, usage
from rowmill.openai.turns import Piece

# By the kind of piece that opens an item: its id's prefix, and the name of its text's events.
_PREFIXES = {"thoughts": "rs", "content": "msg", "call": "fc"}
_EVENTS = {
    "thoughts": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class ResponseReply(Reply):
    NAMED_EVENTS = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._items: list[list[Piece]] = []  # each item of the output, as its pieces
        self._events_sent = 0

    def whole(self, results: Sequence[Result]) -> Json:
        check_result(results[0])
        for piece in self._turn(0).read(results[0].samples[0]):
            self._place(piece)
        self._turn(0).check()
        return self._finished(results)

    def chunks(self, position: int, delta: Delta) -> list[Json]:
        events = self._opening()
        for piece in self._turn(0).push(delta):
            if self._place(piece):
                events += self._item_done(len(self._items) - 2, "completed") + self._item_added()
            if piece.kind != "call":
                scores = {"logprobs": self._entries([piece])} if piece.kind == "content" else {}
                events.append(
                    self._text_event(len(self._items) - 1, "delta", delta=piece.text, **scores)
                )
        return self._numbered(events)

    def ending(self, results: Sequence[Result]) -> list[Json]:
        check_result(results[0])
        self._turn(0).check()
        events = [] if self._items else self._empty_message()
        response = self._finished(results)
        events += self._item_done(len(self._items) - 1, response["status"])
        return self._numbered(
            [*events, {"type": f"response.{response['status']}", "response": response}]
        )

    def failure(self, error: ApiError) -> list[Json]:
        """The first event also has the chat's `error`, which the openai client raises."""
        details = error.body()["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return self._numbered(
            [
                *self._opening(),
                details | {"type": "error", "error": details},
                {"type": "response.failed", "response": response},
            ]
        )

    def _place(self, piece: Piece) -> bool:
        """Says whether the piece opens a new item."""
        items = self._items
        opens = (
            piece.kind == "call" or not items or piece.kind not in ("arguments", items[-1][0].kind)
        )
        if opens:
            items.append([])
        items[-1].append(piece)
        return opens

    def _empty_message(self) -> list[Json]:
        self._place(Piece("content", ""))
        return self._item_added()

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._model,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "previous_response_id": None,
            "store": False,
            **self._call.repeated,
        }

    def _finished(self, results: Sequence[Result]) -> Json:
        turn, used = self._turn(0), usage(results)
        if not self._items:
            self._empty_message()
        status = "incomplete" if turn.finish_reason == "length" else "completed"
        last = len(self._items) - 1
        return self._response(status) | {
            "output": [
                self._item(i, status if i == last else "completed") for i in range(last + 1)
            ],
            "usage": {
                "input_tokens": used["prompt_tokens"],
                "input_tokens_details": used["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": used["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": turn.thought_tokens},
                "total_tokens": used["total_tokens"],
            },
        }

    def _item(self, index: int, status: str) -> Json:
        """While it is in progress it is empty: its text comes in events."""
        first, *rest = pieces = self._items[index]
        item, whole = {"id": self._item_id(index), "status": status}, status != "in_progress"
        if first.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": self._call_id(0, index),
                "name": first.text,
                "arguments": "".join(piece.text for piece in rest if whole),
            }
        content = [self._part(first.kind, pieces)] if whole else []
        if first.kind == "thoughts":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, index: int) -> str:
        return f"{_PREFIXES[self._items[index][0].kind]}_{self._key}_{index}"

    def _part(self, kind: str, pieces: Sequence[Piece]) -> Json:
        part = {"type": _EVENTS[kind], "text": "".join(piece.text for piece in pieces)}
        more = {"annotations": [], "logprobs": self._entries(pieces)} if kind == "content" else {}
        return part | more

    def _opening(self) -> list[Json]:
        if self._events_sent:
            return []
        response = self._response("in_progress")
        return [
            {"type": f"response.{name}", "response": response}
            for name in ("created", "in_progress")
        ]

    def _item_added(self) -> list[Json]:
        index, kind = len(self._items) - 1, self._items[-1][0].kind
        item = self._item(index, "in_progress")
        events = [{"type": "response.output_item.added", "output_index": index, "item": item}]
        if kind != "call":
            events.append(self._event(index, "content_part.added", part=self._part(kind, [])))
        return events

    def _item_done(self, index: int, status: str) -> list[Json]:
        if index < 0:
            return []
        item = self._item(index, status)
        if item["type"] == "function_call":
            events = [
                self._text_event(index, "done", name=item["name"], arguments=item["arguments"])
            ]
        else:
            (part,) = item["content"]
            text = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [
                self._text_event(index, "done", **text),
                self._event(index, "content_part.done", part=part),
            ]
        return [*events, {"type": "response.output_item.done", "output_index": index, "item": item}]

    def _text_event(self, index: int, stage: str, **fields: object) -> Json:
        return self._event(index, f"{_EVENTS[self._items[index][0].kind]}.{stage}", **fields)

    def _event(self, index: int, kind: str, **fields: object) -> Json:
        event = {"type": f"response.{kind}", "item_id": self._item_id(index), "output_index": index}
        place = {} if self._items[index][0].kind == "call" else {"content_index": 0}
        return event | place | fields

    def _numbered(self, events: list[Json]) -> list[Json]:
        first, self._events_sent = self._events_sent, self._events_sent + len(events)
        return [event | {"sequence_number": number} for number, event in enumerate(events, first)]
