"""What a chat's images may be, and where they may come from. No engine runs."""

import asyncio
import base64
import hashlib
from pathlib import Path

import pytest
from hypothesis import given, strategies
from PIL import Image

from lorahost.api.protocols import chat_images
from lorahost.errors import InvalidRequest, LorahostError, TooLarge
from lorahost.settings import Settings
from tests.families.images import chat_body, data_url, encoded, picture
from tests.support.stand_ins import Site

PNG, JPEG = encoded(picture()), encoded(picture(), "JPEG")
LIMITS = {"images": True, "max_images": 2, "max_image_size": 20_000, "max_image_pixels": 10_000}


def inline(body, **options):
    """The files that vLLM is given."""
    settings = Settings(folder=Path(), **LIMITS | options)
    asyncio.run(chat_images.inline_images(body, settings, lambda size: None))
    parts = [part for part in body["messages"][0]["content"] if part["type"] == "image_url"]
    return [base64.b64decode(part["image_url"]["url"].partition(";base64,")[2]) for part in parts]


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.fixture(scope="module")
def site():
    with Site({"/a.png": PNG, "/large": PNG + bytes(20_000), "/moved": "/a.png", "/slow": None}) as running:
        yield running


@pytest.mark.parametrize("file_format", chat_images.FORMATS)
def test_each_format_passes_unchanged(file_format):
    data = encoded(picture(), file_format)
    assert inline(chat_body(data_url(data))) == [data]


@pytest.mark.parametrize(
    "part",
    [
        {"image_url": data_url(PNG)},
        {"type": "input_image", "image_url": data_url(PNG)},
        {"type": "text", "text": "", "uuid": "a", "image_url": {"url": data_url(PNG)}},
        {
            "type": "image_url",
            "image_url": {"url": f"DATA:image/jpeg;BASE64,{base64.encodebytes(PNG).decode()}"},
        },
    ],
)
def test_every_spelling_that_vllm_knows_is_checked(part):
    with pytest.raises(InvalidRequest, match=r"option\.images=true"):
        inline(with_part(dict(part)), images=False)
    assert inline(with_part(part)) == [PNG] and part["uuid"] == hashlib.sha256(PNG).hexdigest()


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (chat_body(*[data_url(PNG)] * 3), InvalidRequest, "option.max_images=2"),
        (chat_body(data_url(PNG + bytes(20_000))), TooLarge, "option.max_image_size=20000"),
        (chat_body(data_url(encoded(Image.new("1", (101, 100))))), TooLarge, "option.max_image_pixels=10000"),
        (chat_body(data_url(encoded(Image.new("1", (201, 1))))), InvalidRequest, "200 times as long"),
        (chat_body(data_url(encoded(picture(), "TIFF"))), InvalidRequest, "none of JPEG"),
        (chat_body(data_url(JPEG[:2] + b"\xff" * 15_000 + JPEG[2:])), InvalidRequest, "damaged"),
        (chat_body("data:image/png,plain"), InvalidRequest, "base64"),
        (chat_body("data:image/png;base64,é"), InvalidRequest, "damaged"),
        (chat_body("file:///images/a.png"), InvalidRequest, "no image URL"),
        (chat_body(5), InvalidRequest, "An image is written"),
        (chat_body(data_url(PNG), mm_processor_kwargs={"size": 10**6}), InvalidRequest, "may not set"),
        (with_part({"type": "video_url", "video_url": {"url": "data:,"}}), InvalidRequest, "not served"),
        (with_part({"image_embeds": "AAAA"}), InvalidRequest, "not served"),
    ],
)
def test_refusals(body, error, words):
    with pytest.raises(error, match=words):
        inline(body)


def test_only_listed_hosts_are_called(site):
    address, calls = f"{site.url}/a.png", len(site.calls)
    for allowed in ("", "127.0.0.1", f"1{site.host}"):
        with pytest.raises(InvalidRequest, match=r"option\.allowed_media_domains"):
            inline(chat_body(address), allowed_media_domains=allowed)
    with pytest.raises(InvalidRequest, match=r"option\.allowed_media_domains"):
        inline(chat_body(address.replace("//", "//listed@")), allowed_media_domains="listed")
    assert len(site.calls) == calls
    assert inline(chat_body(address), allowed_media_domains=f"other, {site.host}") == [PNG]


@pytest.mark.parametrize(
    ("path", "words"),
    [("/large", "max_image_size"), ("/moved", "Redirects are not"), ("/absent", "404"), ("/slow", "within")],
)
def test_what_a_listed_host_may_answer(path, words, site, monkeypatch):
    monkeypatch.setattr(chat_images, "FETCH_SECONDS", 0.2 if path == "/slow" else 60)
    with pytest.raises(LorahostError, match=words):
        inline(chat_body(site.url + path), allowed_media_domains=site.host)


@given(
    strategies.sampled_from(chat_images.FORMATS), strategies.integers(0, 60), strategies.binary(max_size=8)
)
def test_a_damaged_header_passes_or_is_refused(file_format, place, noise):
    data = bytearray(encoded(picture(), file_format))
    data[place : place + len(noise) + 1] = noise
    try:
        assert inline(chat_body(data_url(data))) == [data]
    except LorahostError as error:
        assert str(error).startswith("An image")


@given(strategies.text().map("http://{}".format) | strategies.text())
def test_any_other_url_is_refused_without_a_call(url):
    with pytest.raises(InvalidRequest):
        inline(chat_body(url))
