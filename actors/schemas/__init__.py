"""JSON Schemas as people write them, brought into one dialect for validators and providers."""
