"""The HTTP server's life: listen, serve, and end in order."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from lorahost.api.connections import ConnectionLimits, Connections
from lorahost.api.request_runner import RequestRunner
from lorahost.api.routes import build_router
from lorahost.errors import EngineError
from lorahost.startup.launch import LaunchedEngine
from lorahost.startup.open_service import open_service

log = logging.getLogger(__name__)

# SageMaker kills the container 30 s after SIGTERM.
DRAIN_SECONDS, USAGE_SECONDS = 24.0, 2.5
MAX_HEADER_BYTES = 2**16


class HttpServer(uvicorn.Server):
    """uvicorn's server, with limits on its connections and without its signal handlers."""

    def __init__(self, app: ASGIApp, host: str, port: int, limits: ConnectionLimits) -> None:
        self._connections = Connections(limits)
        config = uvicorn.Config(
            app,
            host=host,
            port=port,
            # Built on h11, as httptools puts no limit on headers.
            http=self._connections.protocol(),
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second."""
        if counter % 5 == 0:
            self._connections.close_overdue()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to `run_server`. uvicorn would stop listening, and /ping must answer 503."""
        yield


async def run_server(launched: LaunchedEngine, max_connections: int) -> None:
    service = await open_service(launched)
    settings, runner, stopping = service.settings, RequestRunner(service), asyncio.Event()
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    server = HttpServer(build_router(runner), settings.host, settings.port, ConnectionLimits(max_connections))
    serving = asyncio.create_task(server.serve())
    log.info("Listening on http://%s:%d", settings.host, settings.port)
    while not (stopping.is_set() or serving.done() or service.engine.failure):
        with suppress(TimeoutError):
            await asyncio.wait_for(stopping.wait(), 0.25)
    log.info("Stopping.")
    await runner.drain(1 if service.engine.failure else DRAIN_SECONDS)
    server.should_exit = True
    await serving
    if service.usage_log:
        await service.usage_log.close(USAGE_SECONDS)
    if failure := service.engine.failure:
        raise EngineError(f"The engine stopped: {failure}")
