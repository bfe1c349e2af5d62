# SPDX-License-Identifier: Apache-2.0
"""The state that the routes share with the supervisor, and the decision to admit a request."""

from hostler_api.engine_config import EngineConfig
from hostler_api.reports import Capacity
from hostler_engine.server.engine import Engine
from hostler_engine.server.errors import ApiError, invalid
from hostler_engine.server.metrics import Metrics
from hostler_engine.server.model import ServedModel


class Service:
    def __init__(self, config: EngineConfig, *, leads: bool = True) -> None:
        self.config = config
        self.leads = leads
        self.engine = Engine(Metrics(config.model.names[0]))
        self.model: ServedModel | None = None
        self.draining = False
        self.accepting = True
        self.requests = 0  # in flight, probes and scrapes aside
        self.body_bytes = 0  # of those
        self.preparing = 0  # of those, the ones being parsed and tokenized

    def loaded(self) -> tuple[ServedModel, Capacity]:
        """Raises 503 unless a request can be served now."""
        if not self.leads:
            raise ApiError(503, "This node only follows. Send the request to node 0.", code="not_leader")
        if not self.accepting:
            raise ApiError(503, "The server is shutting down. Send the request again.", code="shut_down")
        if not self.engine.ready or self.model is None or self.engine.report is None:
            raise ApiError(503, f"The engine is not ready: {self.engine.detail}", code="not_ready")
        return self.model, self.engine.report.capacity

    def check_room(self, sequences: int) -> None:
        """Raises 429 unless the queue has room for that many more."""
        bound = self.loaded()[1].max_sequences + self.config.server.max_queue
        if sequences > bound:
            raise invalid(
                "n", f"The request makes {sequences} sequences, and this server holds {bound} at most."
            )
        if len(self.engine.sequences) + self.preparing + sequences > bound:
            raise ApiError(429, "The queue is full. Try again shortly.", code="queue_full")

    def served_name(self, name: str | None) -> str:
        names = self.config.model.names
        if name and name not in names:
            message = f"There is no model {name[:200]!r}. This server has: {', '.join(names)}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or names[0]
