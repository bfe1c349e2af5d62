# SPDX-License-Identifier: Apache-2.0
import json

import pytest

from hostler_engine.protocol.sampling import Sampling
from tests.support.chat_models import CONFIG, chat_model
from tests.support.scripted_server import EOS, ScriptedServer, events


def complete(server, **fields):
    response = server.http.post("/v1/completions", json={"prompt": "the", "max_tokens": 100} | fields)
    assert response.status_code == 200, response.text
    return events(response) if fields.get("stream") else response.json()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client frowns on text completions
def test_a_whole_answer(server):
    server.say(" is sunny", cached=1)
    answer = server.openai().completions.create(model="team/alias", prompt="the weather")
    assert (answer.model, answer.choices[0].text, answer.choices[0].finish_reason) == (
        "team/alias",
        " is sunny",
        "stop",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2, 3)
    assert answer.usage.prompt_tokens_details.cached_tokens == 1
    assert (server.prompt(), server.submits[0].max_tokens) == ("the weather", 16)


def test_a_stream_has_whole_characters_token_ids_and_usage(server):
    server.say("é😀!")
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(
        server, prompt=[7, 8], stream=True, stream_options=options, return_token_ids=True
    )
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [choice["text"] for choice in choices] == ["", "é", "", "", "", "😀", "!", ""]
    assert [token for choice in choices for token in choice["token_ids"]] == [*server.encode("é😀!"), EOS]
    assert [choice.get("prompt_token_ids") for choice in choices[:2]] == [[7, 8], None]
    assert [choice["finish_reason"] for choice in choices] == [None] * 7 + ["stop"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(range(1, 9))
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 10)


@pytest.mark.parametrize("per_step", [1, 3, 100])
@pytest.mark.parametrize(("keep", "expected"), [(False, "warm, EN then "), (True, "warm, EN then END")])
def test_a_stop_string_ends_the_sequence_in_the_core_too(server, per_step, keep, expected):
    server.say("warm, EN then END and more", per_step=per_step, then="hold")
    chunks = complete(server, stream=True, stop=["END", "never"], include_stop_str_in_output=keep, logprobs=0)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == expected
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", "END")
    assert sum(len(choice["logprobs"]["tokens"]) for choice in choices) == len(
        server.encode("warm, EN then END")
    )
    assert server.aborts == [server.submits[0].id]


def test_the_start_of_a_stop_string_is_released_at_the_end(server):
    server.say("the EN")
    assert complete(server, stop="END")["choices"][0]["text"] == "the EN"


def test_stop_strings_wait_for_min_tokens(server):
    server.say("x.y.z.w")
    assert complete(server, stop=".", min_tokens=4)["choices"][0]["text"] == "x.y.z"


def test_a_stop_token_is_named_and_left_out(server):
    [token] = server.encode("!")
    server.say("warm!", then="stop")
    [choice] = complete(server, stop_token_ids=[token])["choices"]
    assert (choice["text"], choice["stop_reason"]) == ("warm", token)


def test_a_finished_grammar_keeps_its_last_token(server):
    server.say("42", then="stop")
    assert complete(server, structured_outputs={"regex": r"\d\d"})["choices"][0]["text"] == "42"


@pytest.mark.parametrize(("skip", "expected"), [(None, "ab"), (False, "a<|end|>b")])
def test_ignore_eos(server, skip, expected):
    server.say("a<|end|>bc")
    [choice] = complete(server, ignore_eos=True, max_tokens=3, skip_special_tokens=skip)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (expected, "length")
    assert server.submits[0].sampling.stop_tokens == ()


def test_every_sampling_field_reaches_the_core(server):
    same = {
        "temperature": 0.5,
        "top_k": 9,
        "top_p": 0.8,
        "min_p": 0.1,
        "seed": -4,
        "min_tokens": 1,
        "logprobs": 2,
    }
    same |= {
        "presence_penalty": 0.3,
        "frequency_penalty": -0.4,
        "repetition_penalty": 1.2,
        "prompt_logprobs": 3,
    }
    complete(server, **same, logit_bias={"5": -100}, stop_token_ids=[9], priority=-2, cache_salt="tenant")
    [submit] = server.submits
    assert submit.sampling == Sampling(**same, logit_bias={5: -100}, stop_tokens=(EOS, 9))
    assert (submit.priority, submit.cache_salt) == (-2, "tenant")


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1e-30}, {"top_p": 0}])
def test_the_edges_of_sampling_are_greedy(server, fields):
    complete(server, **fields)
    assert (server.submits[0].sampling.temperature, server.submits[0].sampling.top_p) == (0, 1)


def test_prompts_times_n_choices_each_with_its_own_seed(server):
    server.say("a", "b", "c", "d")
    answer = complete(server, prompt=["the", [7, 8]], n=2, seed=2**63 - 1)
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == list(enumerate("abcd"))
    assert [submit.sampling.seed for submit in server.submits] == [2**63 - 1, -(2**63)] * 2
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 8)


def test_unseeded_requests_differ(server):
    complete(server), complete(server)
    assert server.submits[0].sampling.seed != server.submits[1].sampling.seed


def test_echo_scores_the_prompt(server):
    server.say(" is warm")
    [choice] = complete(server, prompt="the city", echo=True, logprobs=1, max_tokens=1)["choices"]
    _, city, verb = server.encode("the city is")
    assert choice["text"] == "the city is"
    assert choice["logprobs"] == {
        "tokens": ["the", " city", " is"],
        "token_logprobs": [None, -city / 100, -verb / 100],
        "top_logprobs": [None, {"e": -0.25, " city": -city / 100}, {"e": -0.25, " is": -verb / 100}],
        "text_offset": [0, 3, 8],
    }


def test_no_tokens_at_all_only_scores(server):
    server.say(" is")
    answer = complete(server, prompt=[70, 71], prompt_logprobs=1, max_tokens=0)
    [choice] = answer["choices"]
    assert (choice["text"], choice["finish_reason"], answer["usage"]["completion_tokens"]) == (
        "",
        "length",
        0,
    )
    assert choice["prompt_logprobs"] == [
        None,
        {
            "71": {"logprob": -0.71, "rank": 30, "decoded_token": "f"},
            "70": {"logprob": -0.25, "rank": 1, "decoded_token": "e"},
        },
    ]


def test_the_models_generation_config_gives_defaults_and_stop_tokens(tmp_path):
    defaults = {"temperature": 0.6, "top_k": 20, "eos_token_id": [3, 4]}
    (chat_model(tmp_path) / "generation_config.json").write_text(json.dumps(defaults))
    with ScriptedServer(tmp_path) as server:
        complete(server, top_k=-1, seed=0)
        assert server.submits[0].sampling == Sampling(temperature=0.6, top_k=0, stop_tokens=(EOS, 3, 4))


def test_a_model_with_no_tokenizer_serves_token_ids(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with ScriptedServer(tmp_path) as server:
        server.say([9])
        [choice] = complete(server, prompt=[7], return_token_ids=True, logprobs=0)["choices"]
        assert (choice["token_ids"], choice["logprobs"]["tokens"]) == ([9, EOS], ["token_id:9", "token_id:1"])
        for fields in [{"prompt": "text"}, {"stop": "x"}, {"response_format": {"type": "json_object"}}]:
            refusal = server.http.post("/v1/completions", json={"prompt": [7]} | fields)
            assert refusal.status_code == 400
            assert "needs a tokenizer" in refusal.json()["error"]["message"]


def test_tokenize_and_back(server):
    text = "the weather é<|end|>"
    answer = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (answer["tokens"], answer["count"], answer["max_model_len"]) == (server.encode(text), 6, 2048)
    assert answer["token_strs"] == server.tokenizer.encode(text).tokens
    assert server.http.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}


def test_tokenize_counts_past_the_context(server):
    assert server.http.post("/tokenize", json={"prompt": " the" * 9000}).json()["count"] == 9000


def test_models_lists_every_alias(server):
    client = server.openai()
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("model", 2048),
        ("team/alias", 2048),
    ]
    assert client.models.retrieve("team/alias").id == "team/alias"
