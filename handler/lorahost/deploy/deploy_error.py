from lorahost.errors import LorahostError


class DeployError(LorahostError):
    """A deployment cannot be made as asked, or AWS refused or failed a step of it."""
