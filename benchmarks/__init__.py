"""callboard beside its peers, and at scale. See docs/benchmarks.md."""
