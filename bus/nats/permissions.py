"""The NATS subjects behind each of the bus's verbs, and the making of streams ahead of use.

Whoever may create a stream or a consumer can point it at anyone's data. So no right given here
includes that, and `provision` is for an administrator.
"""

from collections.abc import Iterable, Mapping

from callboard.bus.nats.lanes import Lane
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import Link


class Rights:
    """What one user may do. Subjects are the bus's own, and may hold wildcards."""

    def __init__(self, team: str, user: str) -> None:
        self._layout = Layout(team)
        self._publish: set[str] = set()
        self._subscribe = {f"_INBOX.{user}.>"}

    def write(self, *subjects: str) -> None:
        for subject in subjects:
            self._use(subject)
            self._publish.add(self._layout.subject(subject))

    def read(self, *subjects: str) -> None:
        """NATS has no narrower right: this opens the whole stream that holds the subject."""
        self._publish |= {f"$JS.API.STREAM.MSG.GET.{self._use(subject)}" for subject in subjects}

    def follow(self, *subjects: str) -> None:
        self.read(*subjects)
        self._subscribe |= {self._layout.subject(f"changed.{subject}") for subject in subjects}

    def listen(self, *prefixes: str) -> None:
        subjects = [f"signal.{prefix}.>" for prefix in prefixes]
        self.read(*subjects)
        self._subscribe |= set(map(self._layout.subject, subjects))

    def measure(self, actor: str, lane: str) -> None:
        self._publish.add(f"$JS.API.CONSUMER.INFO.{self._consumer(actor, lane)}")

    def receive(self, actor: str, lane: str) -> None:
        self.measure(actor, lane)
        consumer = self._consumer(actor, lane)
        self._publish |= {
            f"$JS.API.CONSUMER.MSG.NEXT.{consumer}",
            f"$JS.ACK.{consumer}.>",
            # The longer form, spelt out so that it cannot match the shorter one of another stream.
            f"$JS.ACK.*.*.{consumer}.*.*.*.*.>",
        }

    def as_permissions(self) -> dict[str, dict[str, list[str]]]:
        # To NATS, an empty list of what is allowed allows everything.
        publish = {"allow": sorted(self._publish)} if self._publish else {"deny": [">"]}
        return {"publish": publish, "subscribe": {"allow": sorted(self._subscribe)}}

    def _consumer(self, actor: str, lane: str) -> str:
        return f"{self._use(f'inbox.{actor}')}.{lane}"

    def _use(self, subject: str) -> str:
        """The subject's stream, whose format is checked before any use."""
        stream = str(self._layout.stream(subject)["name"])
        self._publish.add(f"$JS.API.STREAM.INFO.{stream}")
        return stream


async def provision(
    address: str,
    team: str,
    env: Mapping[str, str],
    subjects: Iterable[str],
    lanes: Iterable[tuple[str, str]],
) -> list[str]:
    """Makes what is missing of these subjects' streams and these lanes. Returns the streams."""
    link, layout = Link(address, patient=False, env=env), Layout(team)
    streams = {stream["name"]: stream for stream in map(layout.stream, subjects)}
    await link.connect("provision")
    try:
        for stream in streams.values():
            # A stream in memory goes with a restart, and no actor could make it again.
            await link.ensure(stream | {"storage": "file"})
        for actor, lane in lanes:
            await Lane(link, layout, actor, lane, set()).info()
    finally:
        await link.close()
    return sorted(streams)
