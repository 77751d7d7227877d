from support.stores import store  # noqa: F401
