"""Sends a dataset's rows to a server, a bounded number at a time."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from tunebook.console import counting
from tunebook.core.errors import Incomplete, InputError, first_few, log
from tunebook.core.seeds import derive_seed
from tunebook.data.batches import AllSkipped
from tunebook.data.samples import Sample
from tunebook.data.sampling import Limits
from tunebook.data.selection import Selection
from tunebook.hardware import ranks
from tunebook.hardware.stalls import mark_progress
from tunebook.settings.extraction import ExtractionConfig
from tunebook.settings.language import PreferenceConfig
from tunebook.vlm.passes import batches_in_order
from tunebook.vlm.remote.client import Client, Reply, Unanswered

IN_FLIGHT = 16
# No API has a ban on repetition, so a second try takes another path by chance.
RETRY_TEMPERATURE = 0.7

Replies = list[Reply]  # the first try, and any second


class WithRequests(Protocol):
    records: Selection[Any]

    def __len__(self) -> int: ...

    def request(self, index: int) -> dict[str, Any]:
        """The `messages`, and anything else that this row needs in a request. Raises `BadRow`."""


@dataclass(kw_only=True)
class _Request(Sample):
    body: dict[str, Any]


class _Requests:
    """As a dataset, so that the loader's workers draw the pages."""

    def __init__(self, dataset: WithRequests) -> None:
        self._dataset, self.records = dataset, dataset.records

    def __len__(self) -> int:
        return len(self._dataset)

    def load(self, index: int, epoch: int) -> _Request:
        with self.records.naming_row(index):
            return _Request(index=index, tokens=1, body=self._dataset.request(index))


class Served:
    """In place of a loaded model."""

    def __init__(self, config: PreferenceConfig, *, with_confidence: bool = False) -> None:
        if ranks.world_size() > 1:
            raise InputError("--server needs one process. Raise --eval-batch-size to send more requests at a time")
        self._config, self._in_flight = config, config.eval_batch_size or IN_FLIGHT
        self._client = Client(config, self._in_flight)
        self._options: dict[str, Any] = {"logprobs": True} if with_confidence else {}
        if isinstance(config, ExtractionConfig) and (schema := config.fields_schema):
            form = {"type": "json_schema", "json_schema": {"name": "fields", "schema": schema}}
            self._options = {"response_format": form, "logprobs": True}
        self.unanswered: list[str] = []  # the ids of rows

    def replies(
        self,
        dataset: WithRequests,
        indices: Sequence[int],
        *,
        greedy: bool = False,
        loops: Callable[[str], bool] | None = None,
    ) -> Iterator[tuple[int, Replies]]:
        """As they come. An output that `loops` up to the cap gets a second try. A row that fails is `unanswered`."""
        log.info("asking %s for %s, %d request(s) at a time", self._config.server, self._client.model, self._in_flight)
        outcomes: queue.SimpleQueue[tuple[int, Replies | Exception]] = queue.SimpleQueue()
        loader: Any = _Requests(dataset)

        def ask(request: Any) -> None:
            try:
                outcomes.put((request.index, self._ask(request, greedy, loops)))
            except Exception as error:  # It is raised in the main thread.
                outcomes.put((request.index, error))

        def take(count: int) -> Iterator[tuple[int, Replies]]:
            for _ in range(count):
                index, outcome = _next_of(outcomes)
                advance()
                if isinstance(outcome, Unanswered):
                    self.unanswered.append(dataset.records.id(index))
                    log.warning("%s has no answer: %s", self.unanswered[-1], outcome)
                elif isinstance(outcome, Exception):
                    raise outcome
                else:
                    yield index, outcome

        with counting("answering", len(indices)) as advance:
            waiting = 0
            for micro_batch in batches_in_order(loader, indices, self._config, "", Limits(1)):
                for request in micro_batch.samples:
                    yield from take(ready := max(outcomes.qsize(), waiting + 1 - self._in_flight))
                    # A daemon, so that a job that is stopped does not wait for the server.
                    threading.Thread(target=ask, args=[request], daemon=True).start()
                    waiting += 1 - ready
            yield from take(waiting)

    def all_replies(self, dataset: WithRequests, **options: Any) -> dict[int, Replies]:
        """By index. It stops at the first row that fails, since scores without it would mislead."""
        found = {}
        for index, replies in self.replies(dataset, range(len(dataset)), **options):
            self.require_all_answered()
            found[index] = replies
        self.require_all_answered()
        if not found:
            raise AllSkipped("every sample was skipped; the warnings above say why")
        return dict(sorted(found.items()))

    def require_all_answered(self) -> None:
        if self.unanswered:
            count, names = len(self.unanswered), first_few(self.unanswered)
            raise Incomplete(f"the server has failed on {count} row(s): {names}. The same command asks again")

    def _ask(self, request: _Request, greedy: bool, loops: Callable[[str], bool] | None) -> Replies:
        config = self._config

        def reply(temperature: float, attempt: int) -> Reply:
            options = {"max_tokens": config.max_new_tokens, "temperature": temperature}
            if temperature:
                options |= {"top_p": config.top_p, "seed": derive_seed(config.seed, request.index, attempt) % 2**31}
            return self._client.ask(request.body | self._options | options)

        first = reply(temperature := 0.0 if greedy else config.temperature, 0)
        is_stuck = loops and not first.stopped and loops(first.text)
        return [first, reply(max(temperature, RETRY_TEMPERATURE), 1)] if is_stuck else [first]


def _next_of(outcomes: queue.SimpleQueue[Any]) -> Any:
    while True:
        mark_progress()  # A slow server is no stall: the client has a time limit of its own.
        with suppress(queue.Empty):
            return outcomes.get(timeout=1)
