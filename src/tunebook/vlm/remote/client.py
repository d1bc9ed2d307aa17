"""A client of an OpenAI-compatible server."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import urllib3

from tunebook.console import printable
from tunebook.core.errors import InputError, RunError, first_few
from tunebook.extraction.confidence import describe_fields
from tunebook.settings.extraction import ExtractionConfig
from tunebook.settings.language import ServerSettings

# Not OpenAI's variable, whose key must not go to whichever server is named.
KEY_VARIABLE = "TUNEBOOK_SERVER_KEY"
TIMEOUT = urllib3.Timeout(connect=30, read=3600)  # An answer may wait behind all the others.
UNAVAILABLE = (408, 429, 502, 503, 504)
ABOUT_THE_REQUEST = (400, 413, 422, 500)
RETRIES = urllib3.Retry(
    total=7, backoff_factor=0.5, status_forcelist=(*UNAVAILABLE, 500), allowed_methods=None, raise_on_status=False
)


class Unanswered(RunError):
    """The server has failed on one request, and may answer others."""


class Reply(NamedTuple):
    text: str
    reasoning: str  # if the server has set it apart
    stopped: bool
    # If they were asked for, and the server gives them.
    tokens: Sequence[bytes] = ()
    log_probabilities: Sequence[float] = ()

    def describe(self, text: str, config: ExtractionConfig) -> dict[str, Any]:
        """For a prediction with this text: any confidence, and any fields."""
        sure = {"confidence": math.exp(fmean(self.log_probabilities))} if self.tokens else {}
        scored = self.tokens, self.log_probabilities, lambda tokens: b"".join(tokens).decode(errors="replace")
        return sure | describe_fields(text, self.stopped, config, *scored)


class Client:
    """Threads may share it. It follows no redirect, so pages and the key go only where --server says."""

    def __init__(self, config: ServerSettings, connections: int) -> None:
        url = (config.server or "").rstrip("/").removesuffix("/chat/completions")
        self._url, self._key = url if urlsplit(url).path else f"{url}/v1", os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that no key has")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(maxsize=connections, headers=headers, timeout=TIMEOUT)
        self.model = config.server_model or self._only_model()

    def ask(self, request: dict[str, Any]) -> Reply:
        # `transformers serve` does not sample without this. Most others ignore it, and strict ones refuse it.
        sampling = {"generation_config": '{"do_sample": true}'} if request.get("temperature") else {}
        plain = {name: value for name, value in request.items() if name != "logprobs"}
        *richer, plainest = {
            str(each): each for each in (request | sampling, request, plain | sampling, plain)
        }.values()
        for each in richer:
            with suppress(Unanswered):
                return self._ask(each)
        return self._ask(plainest)

    def _ask(self, request: dict[str, Any]) -> Reply:
        answer = self._send("POST", "chat/completions", RETRIES, request | {"model": self.model})
        match answer:
            case {"choices": [{"message": dict(message), "finish_reason": "stop" | "length" as reason, **more}]}:
                text, reasoning = message.get("content"), message.get("reasoning_content") or message.get("reasoning")
                if isinstance(text, str) or (text is None and isinstance(reasoning, str)):
                    return Reply(text or "", str(reasoning or ""), reason == "stop", *_scored_tokens(more))
        raise Unanswered(f"the server sent no finished answer: {self._quoted(str(answer))}")

    def _only_model(self) -> str:
        match self._send("GET", "models", RETRIES.new(connect=2)):
            case {"data": [{"id": str(name)}]}:
                return name
            case {"data": [_, _, *_] as models}:
                names = [self._quoted(str(model.get("id"))) for model in models if isinstance(model, dict)]
                raise InputError(f"{self._url} serves {first_few(names)}. Choose one with --server-model")
        raise InputError(f"{self._url} lists no model. Name one with --server-model")

    def _send(self, method: str, path: str, retries: urllib3.Retry, body: Any = None) -> Any:
        url = f"{self._url}/{path}"
        try:
            response = self._pool.request(method, url, json=body, retries=retries, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise RunError(f"{url} does not answer: {getattr(error, 'reason', error)}") from None
        fault = f"{url} answered with {response.status}: {self._quoted(response.data.decode(errors='replace'))}"
        if response.status != 200:
            advice = f". Put its key into {KEY_VARIABLE}" * (response.status in (401, 403))
            raise (Unanswered if response.status in ABOUT_THE_REQUEST else RunError)(fault + advice)
        try:
            return response.json()
        except ValueError:
            raise Unanswered(f"{fault}, which is not JSON") from None

    def _quoted(self, text: str) -> str:
        """A server may repeat the key in its message."""
        return printable((text.replace(self._key, "***") if self._key else text)[:300])


def _scored_tokens(choice: dict[Any, Any]) -> tuple[list[bytes], list[float]]:
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        entries = choice["logprobs"]["content"]
        tokens = [bytes(list(entry.get("bytes") or entry["token"].encode())) for entry in entries]
        return tokens, [min(0.0, float(entry["logprob"])) for entry in entries]
    return [], []
