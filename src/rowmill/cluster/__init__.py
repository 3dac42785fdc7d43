"""Prefill on one engine and decode on another, through the interface of MindSpore Lite."""

from rowmill.cluster.llm_engine import LLMEngine, LLMModel
from rowmill.cluster.values import (
    LLMClusterInfo,
    LLMEngineStatus,
    LLMException,
    LLMReq,
    LLMRole,
    Status,
)

__all__ = [
    "LLMClusterInfo",
    "LLMEngine",
    "LLMEngineStatus",
    "LLMException",
    "LLMModel",
    "LLMReq",
    "LLMRole",
    "Status",
]
