"""The application of a server with `cache_transceiver_config`: a plain one's, and its peers' routes."""

from functools import partial

import msgspec

from tailrace.errors import InvalidRequestError, NotAllowedError
from tailrace.protocols.http import Exchange, Route
from tailrace.server.api_key import ApiKey
from tailrace.server.app import App
from tailrace.server.disaggregated.fetcher import BlockFetcher
from tailrace.server.disaggregated.sender import BlockSender
from tailrace.server.disaggregated.wire import (
    BLOCKS_PATH,
    REFERRAL_HEADER,
    STATUS_PATH,
    ModelStatus,
    PeerKey,
    Referral,
    WorkerStatus,
)
from tailrace.server.sites import SitePolicy
from tailrace.service import ModelManager


class WorkerApp(App):
    def __init__(
        self, models: ModelManager, key: ApiKey | None, sites: SitePolicy, peer_key: str, role: str | None
    ) -> None:
        super().__init__(models, key, sites)
        self._peer_key, self._role = PeerKey(peer_key), role
        self._fetcher = BlockFetcher(self._peer_key)
        # These take the peers' key, and the API key is not enough.
        self._routes.append(Route("GET", STATUS_PATH, self._status, needs_key=False))
        if role != "GENERATION":
            sender = BlockSender(models, self._peer_key)
            self._routes.append(Route("POST", BLOCKS_PATH, sender.answer, needs_key=False))

    def _route(self, exchange: Exchange) -> Route:
        route = super()._route(exchange)
        if (referral := exchange.header(REFERRAL_HEADER.encode())) is not None:
            self._peer_key.check(exchange, REFERRAL_HEADER, referral)
            if self._role == "CONTEXT":
                raise NotAllowedError("This server's server_role is CONTEXT, so it fetches no blocks.")
            try:
                exchange.submit = partial(self._fetcher.submit, msgspec.json.decode(referral, type=Referral))
            except msgspec.DecodeError as error:
                raise InvalidRequestError(f"The header {REFERRAL_HEADER} is malformed: {error}.") from None
        return route

    async def _status(self, exchange: Exchange) -> None:
        self._peer_key.check(exchange, STATUS_PATH)
        self._models.check_ready()
        status = WorkerStatus(self._role, 0, [])
        for model in self._models.served():
            if model.spec and (service := model.service):
                status.open_sequences += service.open_sequences
                if service.identity:
                    options = msgspec.to_builtins(model.spec.args)
                    status.models.append(ModelStatus(model.name, service.identity, options))
        await exchange.reply_json(status)
