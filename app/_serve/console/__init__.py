"""The browser console: its page, and the data that it needs beyond `/v1`."""
