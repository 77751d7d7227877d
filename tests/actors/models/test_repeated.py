import hashlib
from copy import deepcopy

from hypothesis import given
from hypothesis import strategies as st
from msgspec import json

from callboard.actors.models.repeated import PromptHasher, RepeatedMessage
from callboard.contracts.models import ModelRequest

MARK = '{"messages":['
messages = st.fixed_dictionaries({"role": st.just("user"), "content": st.text() | st.just(MARK)})


@given(st.lists(st.tuples(st.integers(0, 9), messages, st.booleans(), st.booleans())))
def test_a_prompt_has_its_plain_hash_and_size_however_the_conversation_was_cut_before(changes):
    hasher, conversation = PromptHasher(), []
    for kept, message, is_repeated, has_schema in changes:
        message = RepeatedMessage(message) if is_repeated else message
        conversation = [*conversation[:kept], message]
        schema = {"messages": [], "max_output_tokens": kept} if has_schema else None
        plain = json.encode(ModelRequest(list(map(dict, conversation)), kept, (), schema))

        for each in (conversation, deepcopy(conversation)):
            measured = hasher.measure(ModelRequest(each, kept, (), schema))
            assert measured == (hashlib.sha256(plain).hexdigest(), len(plain))
