"""The servers that the stored tasks began with, and are finished with.

The model takes its orders from the task's input: `call TOOL ORDER` makes that call, and `hang`,
`fail` or `again` at the end says what follows. Any other input is echoed.
"""

import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, pairwise
from string import ascii_lowercase

from support.model_server import HANG, ModelServer, calls, completion
from support.protocols import Reply, error, speaking

AGENTS = {"writer", "reception", "billing", "clerk", "reader", "careful", "guest"}


class Outside:
    """While `is_freezing`, the model and the remote agent leave some work unfinished."""

    def __init__(self, *, is_freezing=False):
        self.is_freezing = is_freezing
        self.model = ModelServer(self._answer)
        self.hung, self.embedded, self.sent = [], [], []
        self._cancels = count()
        self.may_be_costly = threading.Event()

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.model)
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
            server.outside = self
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            self._stack = stack.pop_all()
        self.env = {
            "OUTSIDE": f"http://127.0.0.1:{server.server_port}",
            "OUTSIDE_MODEL": self.model.url,
            "OUTSIDE_SECRET": "whsec_" + "A" * 32,
        }
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _answer(self, request):
        if (api := request["model"]) != "scripted":
            return speaking(api, _think if api == "responses" else _pause)(request)
        messages = request["messages"]
        agent, last = messages[0]["content"].split()[0], messages[-1]
        if agent not in AGENTS:
            return "Summed up."
        if agent in ("careful", "reader"):
            return self._fuss(request) if agent == "careful" else self._read(request)
        text = next(each["content"] for each in reversed(messages) if each["role"] == "user")
        words = text.split()
        offered = [each["function"]["name"] for each in request.get("tools", ())]
        is_due = last["role"] == "user" or (words[-1] == "again" and "error" in last["content"])
        asked = [(tool, order) for tool, order in pairwise(words) if tool in offered]
        if is_due and words[0] == "call" and asked:
            tool, order = asked[0]
            key = {"ask_human": "question", "transfer_to_billing": "note"}.get(tool, "order")
            return calls((tool, {key: order}))
        if self.is_freezing and words[-1] == "hang":
            self.hung.append(text)
            return HANG
        if words[-1] == "fail":
            return error(400, "No.")
        if self.is_freezing and words[-1] == "costly":
            self.hung.append(text)
            self.may_be_costly.wait()
            return completion("dear", {"prompt_tokens": 300, "completion_tokens": 200})
        if last["role"] == "tool":
            return f"{agent} saw {last['content']}"
        return f"{agent}({' '.join(words)})"

    def _fuss(self, request):
        """Answers too early, and then with what the guard refuses."""
        replies = ["early", calls(("mail", {"order": "1"})), "draft", "final"]
        return replies[sum(each["role"] == "assistant" for each in request["messages"])]

    def _read(self, request):
        """Reads until the prompt is too long, and has had to be summarised and shortened."""
        number = sum(each["messages"][0]["content"] == "reader" for each in self._chats())
        if number == 1:
            self.hung.append("reader")
            return HANG
        if number < 5:
            return calls(("manual", {"order": str(number)}))
        if len(json.dumps(request)) > 12_000:
            return error(400, "This model's maximum context length is 3000 tokens.")
        return "read"

    def _chats(self):
        return [each for each in self.model.requests if each["model"] == "scripted"]

    def respond(self, path, body):
        """None stands for an outage."""
        if path.endswith("agent-card.json"):
            way = {"url": f"{self.env['OUTSIDE']}/rpc", "protocolBinding": "JSONRPC"}
            return {"name": "legal", "supportedInterfaces": [way | {"protocolVersion": "1.0"}]}
        if path == "/rpc":
            call = json.loads(body)
            if call["method"] == "CancelTask" and next(self._cancels) == 0:
                return None
            return {"jsonrpc": "2.0", "id": call["id"], "result": self._remote(**call)}
        if path == "/v1/embeddings":
            self.embedded += (texts := json.loads(body)["input"])
            vectors = ([text.count(letter) for letter in ascii_lowercase] for text in texts)
            return {"data": [{"index": n, "embedding": each} for n, each in enumerate(vectors)]}
        return {}  # The webhook, and traces.

    def _remote(self, method, params, **_):
        """A remote task's id is its text, so a new server can carry on with it."""
        if message := params.get("message"):
            self.sent.append(text := message["parts"][0]["text"])
            return {"task": self._remote("GetTask", {"id": message.get("taskId", text)})}
        task = {"id": (id := params["id"]), "contextId": "c"}
        if id.startswith("unsure") and f"law for {id}" not in self.sent:
            question = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": "Which law?"}]}
            return task | {"status": {"state": "TASK_STATE_INPUT_REQUIRED", "message": question}}
        if id != "quick" and self.is_freezing and method != "CancelTask":
            return task | {"status": {"state": "TASK_STATE_WORKING"}}
        artifacts = [{"artifactId": "a", "parts": [{"text": f"legal({id})"}]}]
        return task | {"status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": artifacts}


def _think(request):
    """It needs a higher output limit, and then its sealed reasoning back."""
    if "function_call_output" in (sent := json.dumps(request["input"])):
        return Reply("thought on" if "sealed thought" in sent else "forgot", cited=True, cached=40)
    if request["max_output_tokens"] <= 4096:
        return error(400, "max_tokens or model output limit was reached")
    return Reply(calls=[("refund", {"order": "thought"})], sealed="sealed thought", reasoning=5)


def _pause(request):
    is_first = len(request["messages"]) == 1
    return Reply("Wait.", sealed="x", stop="pause") if is_first else Reply("Done.", cited=True)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        answer = json.dumps(reply := self.server.outside.respond(self.path, body)).encode()
        self.send_response(503 if reply is None else 200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass
