"""The image on which start-up tries a model's encoder."""

from PIL import Image


def sample_image() -> Image.Image:
    """A thin one, as some models scale an image's longer side to a fixed size and then cut it into tiles."""
    return Image.new("RGB", (256, 64), "grey")
