from callboard.actors.models.local.client import LocalModel

__all__ = ["LocalModel"]
