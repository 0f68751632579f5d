"""What the engine and a matcher process say to each other, on one socket for each sequence.

The engine sends the tokens that were sampled, as an array of `TOKEN_TYPE`. The matcher answers with one byte,
which is 1 if it has become slow, and then the mask of the next token: a bit for each id, set if it is
allowed. It sends the first mask unasked, and closes the socket if it cannot go on.
"""

import socket
from typing import Final

TOKEN_TYPE: Final = "i"
# A mask for a million tokens.
LONGEST_MESSAGE = 2**17


def new_socket() -> socket.socket:
    """Its messages arrive whole, so the engine never waits for the rest of one."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
