"""Calls to models.

`endpoint.py` makes a call, over the HTTP and server-sent events of `connection.py`. Everything
specific to a wire protocol is behind the `Adapter` of `adapter.py`, listed in `protocols.py`.
"""
