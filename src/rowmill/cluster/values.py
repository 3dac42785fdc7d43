"""The values that LLMEngine takes and gives. Their names are MindSpore Lite's."""

import itertools
import sys
from dataclasses import dataclass, field
from enum import Enum
from ipaddress import IPv4Address
from numbers import Integral

from rowmill.cluster.address import Address
from rowmill.errors import RowmillError

MAX_ID = 2**64 - 1
_request_ids = itertools.count(1)


class LLMException(RowmillError, RuntimeError):
    """An LLMEngine could not do what it was asked."""


class LLMRole(Enum):
    Prompt = 0
    Decoder = 1


def check_type(name: str, value: object, kind: type | tuple[type, ...], wanted: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {wanted}, not {type(value).__name__}.")


def check_items(name: str, values: object, kind: type | tuple[type, ...], wanted: str) -> None:
    check_type(name, values, (list, tuple), "a list or a tuple")
    assert isinstance(values, list | tuple)
    for index, value in enumerate(values):
        check_type(f"{name}[{index}]", value, kind, wanted)


def whole_number(name: str, value: int, high: int = MAX_ID) -> int:
    """NumPy's integers pass too."""
    check_type(name, value, Integral, "an int")
    if not 0 <= value <= high:
        raise ValueError(f"{name} must be from 0 to {high}, not {value}.")
    return int(value)


@dataclass(frozen=True)
class LLMReq:
    """Names one generation. A Prompt engine and its Decoder are given equal ones."""

    prompt_cluster_id: int
    req_id: int
    prompt_length: int = field(compare=False)  # the two ids alone say which request it is

    def __post_init__(self) -> None:
        for name in ("prompt_cluster_id", "req_id", "prompt_length"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))

    @staticmethod
    def next_req_id() -> int:
        """An id that this process has not been given before."""
        return next(_request_ids)


@dataclass(frozen=True)
class LLMEngineStatus:
    empty_max_prompt_kv: int  # how many more prompts of the model's whole context would fit
    num_free_blocks: int
    num_total_blocks: int
    block_size: int  # tokens in a block, which is a page of the cache
    computed_prompt_tokens: int  # since the model was added
    moved_bytes: int  # of keys and values, sent or pulled


@dataclass(frozen=True)
class Status:
    problem: str | None = None

    def IsOk(self) -> bool:
        return self.problem is None

    def ToString(self) -> str:
        return self.problem or "OK"

    def __str__(self) -> str:
        return self.ToString()

    def __bool__(self) -> bool:
        return self.IsOk()


@dataclass(frozen=True, eq=False)
class LLMClusterInfo:
    """Another engine, and where to find it."""

    remote_role: LLMRole
    remote_cluster_id: int
    local_ip_infos: list[Address] = field(default_factory=list, init=False)
    remote_ip_infos: list[Address] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        check_type("remote_role", self.remote_role, LLMRole, "an LLMRole")
        cluster_id = whole_number("remote_cluster_id", self.remote_cluster_id)
        object.__setattr__(self, "remote_cluster_id", cluster_id)

    def append_local_ip_info(self, address: tuple[str | int, int]) -> None:
        """The interface from which to reach the remote address in the same position."""
        self.local_ip_infos.append(_address(address))

    def append_remote_ip_info(self, address: tuple[str | int, int]) -> None:
        """Where the engine listens. Of several addresses, the first that answers is used."""
        self.remote_ip_infos.append(_address(address))


def _address(pair: tuple[str | int, int]) -> Address:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError(f'An address is a tuple such as ("127.0.0.1", 8001), not {pair!r:.80}.')
    host, port = pair
    check_type("An address's ip", host, (str, int), "a str or an int")
    if isinstance(host, int):  # as in C: the address's four bytes, read as one native integer
        host = str(IPv4Address(whole_number("ip", host, 2**32 - 1).to_bytes(4, sys.byteorder)))
    return Address(host, whole_number("port", port, 65535))
