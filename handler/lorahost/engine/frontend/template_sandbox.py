"""The server's end of the template renderer processes. This imports no vLLM."""

from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection

from jinja2 import TemplateError

from lorahost.adapters.prepared import PreparedAdapter
from lorahost.adapters.sources.file_names import TEMPLATE
from lorahost.engine.template_renderer.process import Rendered, RenderJob, set_up_renderer
from lorahost.errors import AdapterRefused
from lorahost.processes.fork_server import ForkServer, receive

COMPILE_SECONDS, RENDER_SECONDS = 1, 2
_KEPT_IDLE = 4


class TemplateSandbox:
    """The child processes that compile and render tenants' chat templates. Its calls block, in any thread."""

    def __init__(self) -> None:
        self._fork_server = ForkServer("renders chat templates", set_up_renderer)
        # When this is full, the oldest connection is dropped and so closed, which ends its child.
        self._idle: deque[Connection] = deque(maxlen=_KEPT_IDLE)

    def checked_template(self, adapter: PreparedAdapter) -> str | None:
        """The adapter's chat template, if it has one. One that does not compile in time is refused."""
        if TEMPLATE not in adapter.files:
            return None
        template = adapter.read_file(TEMPLATE).decode()
        try:
            # Jinja evaluates constants as it compiles, so even this can take any time.
            self._run(RenderJob(COMPILE_SECONDS, {"conversations": [], "chat_template": template}))
        except TemplateError as error:
            raise AdapterRefused(f"The adapter's chat template does not compile. {error}") from None
        return template

    def render(self, **arguments: object) -> Rendered:
        """Runs transformers' `render_jinja_template`. Raises TemplateError."""
        return self._run(RenderJob(RENDER_SECONDS, arguments))

    def end_idle_children(self) -> None:
        """Frees the templates that they have compiled, which count against every tenant's limit of memory."""
        self._idle.clear()

    def close(self) -> None:
        self._fork_server.close()

    def _run(self, job: RenderJob) -> Rendered:
        child = self._idle_child() or self._fork_server.new_child()
        try:
            child.send(job)
            reply: Rendered | str = receive(child)
        except (EOFError, ConnectionError):
            child.close()
            self._fork_server.check()
            raise TemplateError(
                f"The chat template ran for over {job.cpu_seconds} s. Mend its loops."
            ) from None
        self._idle.append(child)
        if isinstance(reply, str):
            raise TemplateError(reply)
        return reply

    def _idle_child(self) -> Connection | None:
        with suppress(IndexError):
            # An idle child never writes, so a readable pipe means that it died.
            while (child := self._idle.pop()).poll():
                child.close()
            return child
        return None
