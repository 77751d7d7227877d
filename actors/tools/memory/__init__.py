"""A knowledge base that agents search by meaning or by words, and add to."""
