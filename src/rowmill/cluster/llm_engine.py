"""`LLMEngine` and `LLMModel`: their arguments, their order of use, and their errors."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rowmill.cluster.address import Address
from rowmill.cluster.driver import Driver
from rowmill.cluster.futures import awaited
from rowmill.cluster.linking import Links
from rowmill.cluster.options import (
    LINK,
    MODEL,
    SAMPLING,
    among,
    check_options,
    model_from,
    sampling_from,
)
from rowmill.cluster.peer import SILENCE_SECONDS
from rowmill.cluster.roles import DecoderRole, PromptRole
from rowmill.cluster.signing import shared_secret
from rowmill.cluster.store import PromptStore
from rowmill.cluster.values import (
    LLMClusterInfo,
    LLMEngineStatus,
    LLMException,
    LLMReq,
    LLMRole,
    Status,
    check_items,
    check_type,
    whole_number,
)
from rowmill.cluster.wire import Identity, identify
from rowmill.declarations import from_strings
from rowmill.engine.request import Sampling
from rowmill.engine.settings import EngineSettings
from rowmill.errors import RefusedError, RowmillError
from rowmill.executors.devices import choose_devices
from rowmill.planning.fit import check_fits
from rowmill.tls import client_context, server_context

EXPIRE_SECONDS = 300.0

TokenArray = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class _AddedModel:
    driver: Driver
    identity: Identity
    sampling: Sampling
    link_options: dict[str, Any]


@dataclass(frozen=True)
class _Running:
    loaded: _AddedModel
    role: PromptRole | DecoderRole
    links: Links
    address: Address | None  # where it listens


class LLMEngine:
    """Use it in this order: `add_model`, `init`, `link_clusters`, the model, `finalize`."""

    def __init__(self, role: LLMRole, cluster_id: int, batch_mode: str = "auto") -> None:
        check_type("role", role, LLMRole, "an LLMRole")
        check_type("batch_mode", batch_mode, str, "a str")
        self._cluster_id = whole_number("cluster_id", cluster_id)
        if batch_mode not in ("auto", "manual"):
            raise ValueError(f'batch_mode must be "auto" or "manual", not {batch_mode!r}.')
        self._role = role
        self._batch_mode = batch_mode
        self._loaded: _AddedModel | None = None
        self._running: _Running | None = None
        self._resources = ExitStack()
        self._lock = threading.Lock()  # for the calls that set up and tear down

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finalize()

    @property
    def role(self) -> LLMRole:
        return self._role

    @property
    def cluster_id(self) -> int:
        return self._cluster_id

    @property
    def batch_mode(self) -> str:
        return self._batch_mode

    @property
    def address(self) -> Address | None:
        """The host and port on which it listens. With port 0 in "listen", the system chose it."""
        return self._running.address if self._running else None

    def add_model(
        self,
        model_paths: Sequence[str],
        options: dict[str, str],
        postprocess_model_path: str | None = None,
    ) -> "LLMModel":
        """Load a model's id or folder, or one checkpoint's shards."""
        check_items("model_paths", model_paths, str, "a str")
        check_options(options)
        if postprocess_model_path is not None:
            check_type("postprocess_model_path", postprocess_model_path, str, "a str or None")
        with self._lock, _failing("The model cannot be added."):
            if self._loaded is not None:
                raise RefusedError("This engine has one already. Make an engine for each model.")
            values = from_strings(options, {**MODEL, **SAMPLING, **LINK})
            sampling = sampling_from(postprocess_model_path, among(values, SAMPLING))
            settings = self._settings(model_paths, among(values, MODEL))
            driver = Driver(settings)
            self._resources.callback(driver.close)
            identity = identify(driver.engine, settings, self._role.name, self._cluster_id)
            self._loaded = _AddedModel(driver, identity, sampling, among(values, LINK))
            return LLMModel(self, self._loaded)

    def init(self, options: dict[str, str] | None = None) -> None:
        """Get ready to predict. With the option "listen", other engines can link to this one."""
        if options is not None:
            check_options(options)
        with self._lock, _failing("The engine cannot start."), ExitStack() as opened:
            if (loaded := self._loaded) is None:
                raise RefusedError("It has no model. Call add_model first.")
            if self._running is not None:
                raise RefusedError("It is running already.")
            values = loaded.link_options | from_strings(options or {}, LINK)
            secret = shared_secret(values.get("link_secret"))
            silence = values.get("link_timeout", SILENCE_SECONDS)
            links = Links(loaded.identity, secret, silence, client_context(values.get("link_ca")))
            tls = server_context(values.get("tls_cert"), values.get("tls_key"))
            store = PromptStore([loaded.driver], values.get("expire_seconds", EXPIRE_SECONDS))
            opened.callback(store.close)
            address = None
            if "listen" in values:
                from rowmill.cluster.listener import LinkServer, bind_port

                port = bind_port(values["listen"], secret, tls)
                listener = LinkServer(port, secret, loaded.identity, store, tls)
                opened.callback(listener.close)
                address = listener.address
            role = (
                PromptRole(store, loaded.sampling, self._cluster_id)
                if self._role is LLMRole.Prompt
                else DecoderRole(loaded.driver, loaded.sampling, links.peers)
            )
            self._running = _Running(loaded, role, links, address)
            self._resources.push(opened.pop_all())

    def finalize(self) -> None:
        """Stop listening, and free the model and every page. Calls in progress raise."""
        with self._lock:
            self._loaded = self._running = None
            self._resources.close()

    def complete_request(self, llm_req: LLMReq) -> None:
        """Free the request's pages. One that this engine does not hold is ignored."""
        check_type("llm_req", llm_req, LLMReq, "an LLMReq")
        self._started("complete_request").role.complete(llm_req)

    def fetch_status(self) -> LLMEngineStatus:
        running = self._started("fetch_status")
        driver = running.loaded.driver
        with _failing():
            stats = awaited(driver.call(lambda engine: engine.stats()))
        free, size = stats.total_pages - stats.held_pages, running.loaded.identity.page_size
        return LLMEngineStatus(
            empty_max_prompt_kv=free // -(-driver.engine.context // size),
            num_free_blocks=free,
            num_total_blocks=stats.total_pages,
            block_size=size,
            computed_prompt_tokens=running.role.computed_prompt_tokens,
            moved_bytes=running.role.moved_bytes,
        )

    def link_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: float = -1
    ) -> tuple[Status, tuple[Status, ...]]:
        """The status of all, and of each. Those that succeed stay linked, even if others fail."""
        limit = _check_linking(clusters, timeout)
        return _with_overall(self._started("link_clusters").links.link(clusters, limit))

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: float = -1
    ) -> tuple[Status, tuple[Status, ...]]:
        """Never waits: the other engine keeps no record of a link. Pulled requests go on."""
        _check_linking(clusters, timeout)
        links = self._started("unlink_clusters").links
        return _with_overall([links.unlink(cluster.remote_cluster_id) for cluster in clusters])

    def _settings(self, paths: Sequence[str], values: dict[str, Any]) -> EngineSettings:
        asked = values.pop("devices", None)
        if asked and len(asked) > 1:
            raise RefusedError("An LLMEngine runs on one device. Make an engine for each.")
        settings = EngineSettings(
            model_from(paths),
            choose_devices(asked)[0],
            # Later prompts may share an earlier one's pages. A Decoder has no use for idle pages.
            use="library" if self._role is LLMRole.Prompt else "job",
            **values,
        )
        check_fits(settings, [settings.device])
        return settings

    def _started(self, method: str) -> _Running:
        if (running := self._running) is None:
            raise LLMException(f"{method} needs a running engine. Call init first.")
        return running


class LLMModel:
    """Comes from `LLMEngine.add_model`. An input is a prompt, or on a Decoder the latest token."""

    def __init__(self, engine: LLMEngine, loaded: _AddedModel) -> None:
        self._engine = engine
        self._loaded = loaded

    def predict(self, llm_req: LLMReq, inputs: Sequence[TokenArray]) -> list[NDArray[np.int32]]:
        """`inputs` is `[token_ids]`. Calls from several threads are computed together."""
        check_type("llm_req", llm_req, LLMReq, "an LLMReq")
        return self._predict("predict", "auto", [llm_req], inputs)

    def predict_batch(
        self, llm_reqs: Sequence[LLMReq], inputs: Sequence[TokenArray]
    ) -> list[NDArray[np.int32]]:
        """One array for each request, in and out."""
        check_items("llm_reqs", llm_reqs, LLMReq, "an LLMReq")
        return self._predict("predict_batch", "manual", llm_reqs, inputs)

    def _predict(
        self, method: str, mode: str, reqs: Sequence[LLMReq], inputs: Sequence[TokenArray]
    ) -> list[NDArray[np.int32]]:
        check_items("inputs", inputs, np.ndarray, "a NumPy array of integers")
        for array in inputs:
            if array.dtype.kind not in "iu":
                raise TypeError(f"Token ids must be integers, not {array.dtype}.")
        running = self._engine._started(method)
        with _failing():
            if running.loaded is not self._loaded:
                raise RefusedError("This model was finalized. Use the one that was added since.")
            if self._engine.batch_mode != mode:
                raise RefusedError(f'{method} needs an engine whose batch_mode is "{mode}".')
            if len(inputs) != len(reqs):
                raise RefusedError(f"Give one array a request, not {len(inputs)} for {len(reqs)}.")
            if len(set(reqs)) < len(reqs):
                raise RefusedError("A request can be in a batch only once.")
            calls = dict(zip(reqs, map(_token_ids, inputs), strict=True))
            return [np.array([token], np.int32) for token in running.role.predict(calls)]


def _token_ids(array: TokenArray) -> tuple[int, ...]:
    if any(size != 1 for size in array.shape[:-1]):
        raise RefusedError(f"An input has the shape [tokens] or [1, tokens], not {array.shape}.")
    return tuple(array.ravel().tolist())


def _check_linking(clusters: object, timeout: float) -> float | None:
    """Returns the time limit, or None if there is none."""
    check_items("clusters", clusters, LLMClusterInfo, "an LLMClusterInfo")
    check_type("timeout", timeout, (int, float), "a number of seconds")
    if timeout != -1 and not timeout > 0:
        raise ValueError(f"timeout must be above 0, or -1 for none, not {timeout}.")
    return timeout if 0 < timeout < threading.TIMEOUT_MAX else None


def _with_overall(statuses: Sequence[Status]) -> tuple[Status, tuple[Status, ...]]:
    problems = " ".join(status.problem for status in statuses if status.problem)
    return Status(problems or None), tuple(statuses)


@contextmanager
def _failing(*preamble: str) -> Iterator[None]:
    """Raise our errors and the system's as an LLMException, with the preamble before theirs."""
    try:
        yield
    except (RowmillError, OSError) as error:
        raise LLMException(" ".join([*preamble, str(error)])) from error
