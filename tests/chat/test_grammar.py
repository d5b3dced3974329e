"""The tags mean what they should to xgrammar, and the parser reads whatever they allow."""

import json
import random
from functools import cache

import pytest
import xgrammar

from engine.errors import InvalidRequest
from engine.grammars.spec import StructuredOutputs
from tests.chat.families import (
    CITY,
    NOW,
    OSLO,
    TEMPLATES,
    THINKS,
    TOOLS,
    jinja,
    parse,
    prepare,
    spelled,
    tokenizer,
)
from tests.support.models import EOS

families = pytest.mark.parametrize("family", TEMPLATES)


@cache
def compiler():
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer()), max_threads=1
    )


def matcher(prepared):
    tag = json.dumps(prepared.structured.structural_tag)
    return xgrammar.GrammarMatcher(compiler().compile_structural_tag(tag))


def allows(prepared, text):
    tokens = [*tokenizer().encode(text, add_special_tokens=False), EOS]
    return all(map(matcher(prepared).accept_token, tokens))


@families
@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({}, {"prose", "one", "other", "two"}),
        ({"parallel_tool_calls": False}, {"prose", "one", "other"}),
        ({"tool_choice": "required"}, {"one", "other", "two"}),
        ({"tool_choice": "weather"}, {"one"}),
        ({"tool_choice": {"type": "function", "function": {"name": "weather_now"}}}, {"other"}),
        ({"structured": StructuredOutputs(json=CITY)}, {"json", "one", "other", "two"}),
    ],
)
def test_the_choice_of_tools_decides_what_can_be_written(family, fields, allowed):
    replies = {
        "prose": "Ça va < 3",
        "one": spelled(family, OSLO),
        "other": spelled(family, NOW),
        "two": spelled(family, OSLO, NOW),
        "bad arguments": spelled(family, ("weather", '{"city": 1}')),
        "surplus arguments": spelled(family, ("weather_now", '{"city": 1}')),
        "unknown tool": spelled(family, ("climate", "{}")),
    } | ({"json": OSLO[1]} if "structured" in fields else {})
    prepared = prepare(family, tools=TOOLS, **fields)
    assert {name for name, text in replies.items() if allows(prepared, text)} == allowed


def test_none_hides_the_tools_and_forbids_a_call():
    prepared = prepare("hermes", tools=TOOLS, tool_choice="none")
    assert prepared.tokens == prepare("hermes").tokens
    assert allows(prepared, "Sunny")
    assert not allows(prepared, spelled("hermes", OSLO))


def test_the_markers_are_the_tokens_of_the_syntax():
    assert set(prepare("new mistral", tools=TOOLS).markers) == {"[TOOL_CALLS]", "[ARGS]"}
    assert set(prepare(TEMPLATES["new mistral"] + THINKS).markers) == {"<think>", "</think>"}
    assert not allows(prepare("new mistral", tools=TOOLS), "a stray [ARGS]")


def test_a_plain_chat_keeps_the_callers_constraint():
    wanted = StructuredOutputs(regex="a+")
    assert prepare("hermes", structured=wanted).structured is wanted
    assert prepare(jinja(THINKS, opener="</think>"), structured=wanted).structured is wanted
    assert prepare(jinja(THINKS)).structured is None


@pytest.mark.parametrize(
    ("wanted", "answer"),
    [
        ({"json": json.dumps(CITY)}, OSLO[1]),
        ({"json_object": True}, '{"a": [1]}'),
        ({"regex": "a+"}, "aa"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'root ::= "b"'}, "b"),
        ({"structural_tag": {"format": {"type": "const_string", "value": "c"}}}, "c"),
    ],
)
def test_reasoning_may_come_before_any_form(wanted, answer):
    free = prepare(jinja(THINKS), structured=StructuredOutputs(**wanted))
    assert allows(free, answer)
    assert allows(free, f"<think>\nHm</think>\n\n{answer}")
    assert not allows(free, "<think>Hm</think>other")
    opened = prepare(jinja(THINKS, opener="<think>\n"), structured=StructuredOutputs(**wanted))
    assert allows(opened, f"Hm</think>{answer}")
    assert not allows(opened, answer)


@pytest.mark.parametrize(
    "wanted", [{}, {"regex": "a", "json": True}, {"json": "{"}, {"structural_tag": "[]"}]
)
def test_a_bad_form_is_refused_by_name(wanted):
    with pytest.raises(InvalidRequest) as refused:
        prepare("hermes", tools=TOOLS, structured=StructuredOutputs(**wanted))
    assert refused.value.param == "structured_outputs"


@families
def test_a_model_that_writes_at_random_still_makes_valid_calls(family):
    rng, vocabulary = random.Random(family), tokenizer()
    prepared = prepare(TEMPLATES[family] + THINKS, tools=TOOLS, tool_choice="required")
    mask = xgrammar.allocate_token_bitmask(1, len(vocabulary))
    endings = {EOS, *vocabulary.convert_tokens_to_ids(['"', "}", "</think>"])}
    for _ in range(5):
        state, tokens = matcher(prepared), []
        while EOS not in tokens[-1:]:
            state.fill_next_token_bitmask(mask)
            words = mask[0].tolist()
            allowed = [t for t in range(len(vocabulary)) if words[t // 32] >> t % 32 & 1]
            tokens += rng.choices(allowed, [30 if t in endings else 1 for t in allowed])
            assert state.accept_token(tokens[-1])
        _, content, calls, cut_off = parse(prepared, vocabulary.decode(tokens[:-1]))
        assert (content, bool(calls), cut_off) == ("", True, False)
        for name, arguments in calls:
            assert list(json.loads(arguments)) == (["city"] if name == "weather" else [])
