from hypothesis import given
from hypothesis import strategies as st

from lorahost.engine.frontend.detokenizer import Detokenizer, StopSequences
from tests.support.models import VOCAB, make_tokenizer

TOKENIZER = make_tokenizer()
letters = st.text("ab", min_size=1, max_size=3)


@given(prompt=st.text(max_size=5), answer=st.text(st.characters(exclude_categories=["Cs"]), max_size=12))
def test_pieces_add_up_to_the_text(prompt, answer):
    detokenizer = Detokenizer(TOKENIZER, TOKENIZER.encode(prompt.encode(errors="replace").decode()))
    pieces = [detokenizer.add(token) for token in TOKENIZER.encode(answer)]
    assert "".join(pieces) + detokenizer.flush() == answer


@given(ids=st.lists(st.integers(0, VOCAB + 5), max_size=6))
def test_the_text_of_tokens_is_transformers(ids):
    tokens = list(filter(None, TOKENIZER.convert_ids_to_tokens(ids)))
    assert Detokenizer(TOKENIZER, []).text_of(ids) == TOKENIZER.convert_tokens_to_string(tokens)


@given(
    pieces=st.lists(letters, min_size=1, max_size=8), stops=st.lists(letters, max_size=3), keep=st.booleans()
)
def test_text_ends_at_the_first_stop_sequence_however_it_is_cut(pieces, stops, keep):
    text = expected = "".join(pieces)
    for end in reversed(range(len(text) + 1)):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(map(len, ending))]
    sequences, passed = StopSequences(stops, keep=keep), ""
    for index, piece in enumerate(pieces):
        passed += sequences.add(piece, last=index == len(pieces) - 1)
        if sequences.found:
            break
    assert passed == expected
