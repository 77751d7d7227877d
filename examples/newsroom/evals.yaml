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
    expect: {triage.kind: question}
    check: "'10' in output or 'ten' in output"
  - name: an article waits for approval
    input: Write an article on the closure of the river bridge.
    expect: {triage.kind: article, result.status: waiting}
    check: "'March' in writer.body and '10 weeks' in writer.body"
  - name: an approved article is published
    input: Write an article on the library's new opening hours.
    person: approve
    expect: {triage.kind: article, output.path: published/article.md}
    check: "'Monday' in writer.body and 'April' in writer.body"
  - name: a vague job goes to a person
    input: Do something about that thing from yesterday.
    expect: {triage.kind: vague, result.status: waiting}
