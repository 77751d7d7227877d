import hashlib
from copy import deepcopy

from hypothesis import given
from hypothesis import strategies as st
from msgspec import json

from callboard.actors.models.repeated import PromptHasher, RepeatedMessage, ready_to_encode
from callboard.contracts.models import ModelRequest

MARK = '],"max_output_tokens":'
messages = st.fixed_dictionaries({"role": st.just("user"), "content": st.text() | st.just(MARK)})


@given(st.lists(st.tuples(st.integers(0, 9), messages, st.booleans())))
def test_a_prompt_has_its_plain_hash_however_the_conversation_was_cut_before(changes):
    hasher, conversation = PromptHasher(), []
    for kept, message, has_schema in changes:
        conversation = [*conversation[:kept], message]
        schema = {"enum": [], "max_output_tokens": kept} if has_schema else None
        prompt = json.encode(ModelRequest(conversation, kept, (), schema))

        assert hasher.hexdigest(prompt) == hashlib.sha256(prompt).hexdigest()


@given(st.lists(messages))
def test_repeated_messages_and_their_copies_encode_as_plain_ones_do(plain):
    repeated = deepcopy(list(map(RepeatedMessage, plain)))

    assert json.encode(ready_to_encode(repeated)) == json.encode(plain)
