"""Remembers the results of two pure functions, which would otherwise take a third of a run."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

from nacl.bindings import crypto_sign, crypto_sign_BYTES, crypto_sign_ed25519_sk_to_pk
from nacl.signing import VerifyKey

from callboard.actors.tools import python
from callboard.contracts import signing


@contextmanager
def remembered_signatures():
    """A signature made in the block is valid for its own key and bytes. Others are verified."""
    made, public_of = set(), cache(crypto_sign_ed25519_sk_to_pk)

    def sign(message, secret):
        signed = crypto_sign(message, secret)
        made.add((public_of(secret), message, signed[:crypto_sign_BYTES]))
        return signed

    class Key:
        def __init__(self, public):
            self.public = public

        def verify(self, message, signature):
            if (self.public, message, signature) not in made:
                VerifyKey(self.public).verify(message, signature)

    with patch.multiple(signing, crypto_sign=sign, VerifyKey=Key):
        yield


def remembered_tools():
    """A process that restarts in the block gets the schemas that were built for the last one."""
    return patch.object(python, "bind_function", cache(python.bind_function))
