"""Streamed pieces add up to the text that one decoding of all tokens gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from triton_lora.router.version.routes import all_selectors, digest_in, selectors_of
from triton_lora.router.version.text import Detokeniser, StopWords

seeded = settings(derandomize=True, deadline=None, max_examples=150)
texts = st.text("ab é山☕🙂\n", min_size=1, max_size=12)


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    """As in Llama 2 and Mistral: bytes for what it lacks, and the first space is dropped."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {each: n for n, each in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer


@pytest.mark.parametrize("tokenizer", [byte_level(), sentencepiece()])
@seeded
@given(prompt=texts, answer=texts)
def test_no_character_is_split_and_no_space_is_lost(tokenizer, prompt, answer):
    text = Detokeniser(tokenizer.decode, tokenizer.encode(prompt).ids)

    pieces = [text.add([token]) for token in tokenizer.encode(answer).ids]

    assert "".join(pieces) == answer
    assert text.add([], is_last=True) == ""


def test_an_answer_that_ends_in_half_a_character_says_so():
    tokenizer = byte_level()
    text = Detokeniser(tokenizer.decode, tokenizer.encode("a").ids)

    assert text.add(tokenizer.encode("山").ids[:2]) == ""
    assert text.add([], is_last=True) == "\ufffd"


@seeded
@given(st.lists(st.text("abc", max_size=3), max_size=6), st.text("abc", min_size=1, max_size=4))
def test_text_ends_before_a_stop_word_however_it_is_cut(pieces, word):
    stop, sent = StopWords([word, ""]), ""

    for piece in [*pieces, None]:
        sent += stop.add(piece or "", is_last=piece is None)
        if stop.found:
            break

    before, found, _ = "".join(pieces).partition(word)
    assert (sent, stop.found) == (before, bool(found))


@seeded
@given(st.text("0123456789abcdef", min_size=12, max_size=12), st.randoms())
def test_a_revision_is_known_by_its_inputs_in_any_order(digest, random):
    inputs = [*selectors_of(digest), "text_input"]
    random.shuffle(inputs)

    assert digest_in(inputs) == digest
    assert set(selectors_of(digest)) <= set(all_selectors())
