"""The HTTP gateway. It holds no state but rate limits, so any replica serves any task."""
