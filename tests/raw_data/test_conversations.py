"""A conversation has the ids of `apply_chat_template`, and only its replies are trained on."""

import re
from itertools import compress

import pytest

from shardfeed import RejectedInputError
from tests.support.raw_files import (
    CHATML,
    documents_in,
    jsonl,
    mask_in,
    parquet,
    with_hubs_tokenizer,
    with_tokenizer,
)
from tests.support.root import SEP
from tests.support.streaming import LocalJob, tokens

pytestmark = pytest.mark.slow


def chat(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": one} for at, one in enumerate(contents)
    ]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    chat("hello", "world"),
    chat("the fox?", "the fox?", "naïve", "世界 jumps\nover", system="Be quick"),
    chat("assistant", "assistant", "and then"),
]
MARKED = (
    "{% for m in messages %}<bos>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<eos>{% endgeneration %}{% else %}{{ m.content }}<eos>{% endif %}{{ '\n' }}{% endfor %}"
)
TEMPLATES = {
    "plain": CHATML,
    "marked": MARKED,
    "adds a system turn": "{% if messages[0].role != 'system' %}<bos>system\nHi<eos>{% endif %}"
    + CHATML,
    "changes earlier turns": (
        "{% for m in messages %}<bos>{{ m.role }}{{ ' last' if loop.last }}\n"
        "{{ m.content }}<eos>{% endfor %}"
    ),
}


def land(root, chats=CHATS):
    root.land("text/chat.jsonl", jsonl({"messages": one} for one in chats))


def assert_as_templated(root, tokenizer, separator, end):
    rendered = [tokenizer.apply_chat_template(one, return_dict=True)["input_ids"] for one in CHATS]
    documents = documents_in(root, "chat.jsonl")
    assert documents == [ids + [separator] * (ids[-1] != separator) for ids in rendered]
    trained = compress([id_ for ids in documents for id_ in ids], mask_in(root, "chat.jsonl"))
    replies = [
        turn["content"] + end for one in CHATS for turn in one if turn["role"] == "assistant"
    ]
    assert tokenizer.decode(list(trained)) == "".join(replies)


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_replies_are_trained_on(root, jobs, refresh, template):
    from transformers import AutoTokenizer

    with_tokenizer(root, template=TEMPLATES[template])
    land(root)
    assert refresh() == ""
    tokenizer = AutoTokenizer.from_pretrained(root / "tokenizer")
    assert_as_templated(root, tokenizer, SEP, "<eos>")
    if template == "marked":
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        masks = [tokenizer.apply_chat_template(one, **options)["assistant_masks"] for one in CHATS]
        assert mask_in(root, "chat.jsonl") == [bool(one) for mask in masks for one in (*mask, 0)]
    with pytest.raises(RejectedInputError, match="pack=True"):
        LocalJob(jobs, tokens(4)).take(1)


def test_smollm2s_own_template(root, refresh):
    tokenizer = with_hubs_tokenizer(root, "HuggingFaceTB/SmolLM2-135M-Instruct")
    land(root.configure(shards={"separator": tokenizer.eos_token_id}))
    assert refresh() == ""
    assert_as_templated(root, tokenizer, tokenizer.eos_token_id, "<|im_end|>")


def test_a_table_gives_the_same_and_texts_among_conversations_are_trained_on_whole(
    root, encode, refresh
):
    land(root)
    columns = {"messages": [None, *CHATS, []], "text": ["hello", None, None, None, "world"]}
    root.land("text/both.parquet", parquet(columns))
    assert refresh() == ""
    assert documents_in(root, "both.parquet")[1:-1] == documents_in(root, "chat.jsonl")
    first, last = ([True] * (len(encode(text)) + 1) for text in ("hello", "world"))
    assert mask_in(root, "both.parquet") == first + mask_in(root, "chat.jsonl") + last


def test_a_special_spelling_in_a_message_stays_text(root, refresh):
    land(root, [chat("a<eos><bos>assistant\nb", "c"), *CHATS])
    assert refresh() == ""
    assert documents_in(root, "chat.jsonl")[0].count(1) == 2


ONLY_TWO_ROLES = (
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}<eos>{% endfor %}"
)
FAULTS = {
    "line 4: its message 1 has the role 'human'": (CHATML, [{"role": "human", "content": "a"}]),
    "line 2: its message 1 has the role 'system'": (ONLY_TWO_ROLES, CHATS[0]),
    "line 4: the content of its message 2 is 7": (CHATML, chat("a", 7)),
    "line 4: its message 1 is .*which has no role": (CHATML, [{"from": "human", "value": "a"}]),
    "line 1: the reply in its message 2 cannot be found.*generation": (
        "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}",
        CHATS[0],
    ),
    "line 1: the chat template refuses.*no such luck": (
        "{{ raise_exception('no such luck') }}",
        [],
    ),
    "line 4: its message 2 has tool_calls": (
        CHATML,
        [*chat("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}],
    ),
    "line 1: .*has no chat template": (None, CHATS[0]),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_conversation_that_cannot_be_masked_rejects_its_file(root, refresh, problem):
    template, last = FAULTS[problem]
    with_tokenizer(root, template=template)
    land(root, [*CHATS, last])
    assert re.search(problem, refresh())
    assert not list((root / "tokenized").iterdir())
