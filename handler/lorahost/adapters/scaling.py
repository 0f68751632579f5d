"""An adapter's scaling, which the prepared form has multiplied into b.

LoRAX's strategies merge the matrices as they were saved, so they have to divide by it again. It is kept
beside the prepared file, because in it every digest would change.
"""

from typing import Literal

# A number, or why the saved matrices cannot be had back: its layers have several scalings, its pairs were
# converted to fit the base, or pairs with a half of zeros were left out. "in_head": some were added into
# the weights of its classifier's head, which rules out `cat` too. None where it was not recorded.
Scaling = float | Literal["several", "converted", "zero_pairs", "in_head"] | None
