# SPDX-License-Identifier: Apache-2.0
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from hostler_api.errors import HostlerError
from hostler_engine.server.errors import ApiError
from hostler_engine.server.text.detokenizer import Detokenizer
from hostler_engine.server.text.template import ChatTemplate
from hostler_engine.server.text.tokenizer import Tokenizer
from tests.support.chat_models import chat_model
from tests.support.models import granite, smollm2

letters = st.text("abé😀", min_size=1, max_size=4)


def stream(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer.token_bytes, [], keep_stop=False)
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.finish()


def render(folder, messages):
    template = ChatTemplate(folder, Tokenizer(folder))
    return template.render(messages, None, {}, add_generation_prompt=True, continue_final_message=False)


@settings(max_examples=200, deadline=None)
@given(st.text("abé😀", max_size=20), st.lists(letters, max_size=3), st.integers(1, 7))
def test_the_stream_is_the_text_before_its_first_stop_string(text, stop, token_size):
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop)))
    end = next(ends, None)
    expected = text if end is None else text[: end - max(len(s) for s in stop if text[:end].endswith(s))]

    raw = text.encode()
    detokenizer = Detokenizer(lambda start: raw[start : start + token_size], stop, keep_stop=False)
    sent = ""
    for start in range(0, len(raw), token_size):
        sent += detokenizer.feed(start)
        if detokenizer.stopped_by:
            break
    assert sent + detokenizer.finish() == expected
    assert (detokenizer.stopped_by is None) == (end is None)


def test_text_is_held_no_longer_than_it_could_be_a_stop_string():
    pieces = [b"one ", b"ST", b"AR", b"T S"]
    detokenizer = Detokenizer(pieces.__getitem__, ["STOP"], keep_stop=False)
    assert [*map(detokenizer.feed, range(4)), detokenizer.finish()] == ["one ", "", "STAR", "T ", "S"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [smollm2, granite])
def test_tokens_and_templates_agree_with_transformers(model):
    from transformers import AutoTokenizer

    oracle, ours = AutoTokenizer.from_pretrained(model()), Tokenizer(model())
    text = "def größe():\n\t\treturn '東京 🦜' * 2  # it's <|im_end|> done , ok\r\n"
    tokens = ours.encode(text, add_special_tokens=True)
    assert tokens == oracle.encode(text)
    assert stream(ours, tokens) == ours.decode(tokens) == text
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    assert render(model(), messages) == oracle.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def test_a_sentencepiece_vocabulary_keeps_its_spaces_and_bytes(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257, "▁a": 258}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    tokens = tokenizer.encode("a 東a", add_special_tokens=False)
    assert tokens == backend.encode("a 東a").ids
    assert stream(tokenizer, tokens) == " a 東a"


def test_a_vocabulary_that_llguidance_cannot_read_still_streams(tmp_path):
    Backend(models.WordLevel({"one": 0, "two": 1}, unk_token="one")).save(str(tmp_path / "tokenizer.json"))
    assert stream(Tokenizer(tmp_path), [1, 0, 99]) == " two one"


def test_tokens_that_only_the_settings_list_are_added(tmp_path):
    token = Backend.from_file(str(chat_model(tmp_path) / "tokenizer.json")).get_vocab_size()
    listed = {"added_tokens_decoder": {str(token): {"content": "<|late|>", "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(listed))
    assert Tokenizer(tmp_path).encode("<|late|>", add_special_tokens=False) == [token]


def test_a_damaged_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"version": "1.')
    with pytest.raises(HostlerError, match=r"tokenizer\.json.*Download the model again"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("", "no chat template"),
    ],
)
def test_a_template_that_fails_gives_400(tmp_path, template, cause):
    (chat_model(tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(ApiError, match=cause) as raised:
        render(tmp_path, [{"role": "user", "content": "hi"}])
    assert raised.value.status == 400
