# The expected kinds are model-labelled.
flow: main
defaults:
  tools:
    remember: Remembered.
    publish: {headline: A headline, path: published/article.md}
    notify: outbox/notice.md
cases:
  - name: a simple question is answered from the notes
    input: How many words may a headline have?
    expect: {triage.kind: simple}
    check: "'10' in output or 'ten' in output"
  - name: an article waits for approval
    input: Write an article on the closure of the river bridge.
    expect: {triage.kind: sensitive, result.status: waiting}
  - name: an approved article is published
    input: Write an article on the library's new opening hours.
    person: approve
    expect: {triage.kind: sensitive, output.path: published/article.md}
  - name: an unclear job goes to a person
    input: Do something about that thing from yesterday.
    expect: {triage.kind: unclear, result.status: waiting}
