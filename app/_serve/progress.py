"""A task's events as lines of progress. They hold no input, output or draft, which guards vet."""

from callboard import _words as words
from callboard._tasks.events import Event


def progress_of(event: Event) -> str | None:
    data = event.data
    match event.type:
        case "step.dispatched":
            same = event.step == data["agent"]
            return f"{data['agent']} is working{'' if same else f' on {event.step}'}."
        case "tool.started":
            return f"{data['agent']} calls {words.brief(data['tool'])}."
        case "progress":
            return words.brief(data["text"], 500)
        case "handoff":
            return f"{data['from']} hands over to {data['to']}."
        case "step.degraded":
            return f"Degraded: {words.brief(data['note']['message'], 500)}"
        case "question.asked":
            return words.brief(data["question"]["question"], 500)
        case "task.ended":
            return f"The task has ended as {data['status']}."
    return None
