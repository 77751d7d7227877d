# The search results are made up, so these cases need no search server.
flow: main
defaults:
  tools: {save_results: Saved.}
cases:
  - name: the summary merges the web and the notes
    input: What would a heat pump cost our office, and how efficient are they?
    tools:
      web_search: &results
        - title: Heat pump efficiency
          url: https://example.org/heat-pumps
          snippet: A heat pump gives about 3.2 units of heat for each unit of electricity.
    check: ["'3.2' in output", "'18,000' in output"]
  - name: cached results stand in when search is down
    input: How efficient are heat pumps?
    faults: {tools: [web_search]}
    tools:
      load_results: {query: heat pump efficiency, day: "2025-01-02", results: *results}
    check: ["'3.2' in output", "'cache' in output | lower", result.degraded]
