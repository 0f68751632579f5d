"""What admission knows of one call."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from lorahost.errors import LorahostError
from lorahost.tenants.tenant import Tenant


@dataclass(eq=False)
class Ticket:
    """One inference or admin call, from its first byte to the last of its reply."""

    # The tenant whose key it carries. Otherwise each adapter that it names is a tenant.
    tenant: Tenant | None
    # Interrupts the call, which then answers with that error.
    interrupt: Callable[[LorahostError], None]
    # Those of its sequences that have not finished, by tenant.
    sequences: Counter[str] = field(default_factory=Counter)
    # Once a sequence has started, no limit refuses the call.
    has_started: bool = False
    is_refused: bool = False
    # Whether another call has been refused for its sake.
    has_made_room: bool = False
    # Of its body and images in memory, or of its upload on the disk.
    size: int = 0

    def refuse(self, reason: LorahostError) -> None:
        self.is_refused = True
        self.interrupt(reason)
