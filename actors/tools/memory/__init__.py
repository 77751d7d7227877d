"""A knowledge base that agents search by meaning, and add to."""
