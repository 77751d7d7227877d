# The search results are made up, so these cases need no search server.
flow: main
cases:
  - name: the summary merges the web and the notes
    input: What would a heat pump cost our office, and how efficient are they?
    tools:
      web_search:
        - title: Heat pump efficiency
          url: https://example.org/heat-pumps
          snippet: A heat pump gives about 3.2 units of heat for each unit of electricity.
    check: ["'3.2' in output", "'18,000' in output"]
  - name: the notes still answer when search is down
    input: What would a heat pump cost our office?
    faults: {tools: [web_search]}
    check: ["'18,000' in output", result.degraded]
