"""The NATS permissions that each bus operation needs, and the creation of streams in advance.

Whoever may create a stream or a consumer can point it at anyone's data. So no right given here
includes that, and `provision` is for an administrator.

NATS does not check a request's reply subject against its sender's permissions, so the server's
answer could be steered into another's stream, or into a call that purges it. So each user is alone
in an account that imports only its own subjects, and answers can go nowhere else.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from callboard.bus.nats.lanes import Lane
from callboard.bus.nats.layout import Layout
from callboard.bus.nats.link import Link

Settings = dict[str, Any]
API_PREFIX = "JS.callboard.API"
"""The JetStream API's prefix in a user's account, where `$JS.API` reports no JetStream."""


class Rights:
    """What one user may do. Subjects are the bus's own, and may hold wildcards."""

    def __init__(self, team: str, user: str) -> None:
        self.name = f"{_team_account(team)}-{user}"
        self._layout = Layout(team)
        self._publish: set[str] = set()
        self._subscribe: set[str] = set()
        self._replies = f"_INBOX.{user}.>"

    def write(self, *subjects: str) -> None:
        for subject in subjects:
            self._use(subject)
            self._publish.add(self._layout.subject(subject))

    def write_blind(self, subject: str) -> None:
        """Allow publishing, without the stream's information, which lists its subjects."""
        self._publish.add(self._layout.subject(subject))

    def read(self, *subjects: str) -> None:
        """Allow reading the subject's whole stream, since NATS has no narrower right."""
        self._publish |= {
            f"{API_PREFIX}.STREAM.MSG.GET.{self._use(subject)}" for subject in subjects
        }

    def remove(self, subject: str) -> None:
        """Allow purging the subject's whole stream."""
        self._publish.add(f"{API_PREFIX}.STREAM.PURGE.{self._use(subject)}")

    def shred(self, *subjects: str) -> None:
        """Allow reading and deleting any message of the subject's stream."""
        self.read(*subjects)
        self._publish |= {f"{API_PREFIX}.STREAM.MSG.DELETE.{self._use(each)}" for each in subjects}

    def follow(self, *subjects: str) -> None:
        self.read(*subjects)
        self._subscribe |= {self._layout.subject(f"changed.{subject}") for subject in subjects}

    def listen(self, *prefixes: str) -> None:
        subjects = [f"signal.{prefix}.>" for prefix in prefixes]
        self.read(*subjects)
        self._subscribe |= set(map(self._layout.subject, subjects))

    def measure(self, actor: str, lane: str) -> None:
        self._publish.add(f"{API_PREFIX}.CONSUMER.INFO.{self._consumer(actor, lane)}")

    def receive(self, actor: str, lane: str) -> None:
        self.measure(actor, lane)
        consumer = self._consumer(actor, lane)
        self._publish |= {
            f"{API_PREFIX}.CONSUMER.MSG.NEXT.{consumer}",
            f"$JS.ACK.{consumer}.>",
            # The long form of an ack subject, spelt out so as not to match another stream's acks.
            f"$JS.ACK.*.*.{consumer}.*.*.*.*.>",
        }

    def account(self, nkey: str, everyone: Sequence["Rights"]) -> Settings:
        """Return the user's account. Imports confine it; permissions make refusals visible."""
        publish, subscribe = sorted(self._publish), _widest(self._subscribe)
        permissions = {
            # To NATS, an empty list of what is allowed allows everything.
            "publish": {"allow": publish} if publish else {"deny": [">"]},
            "subscribe": {"allow": [self._replies, *subscribe]},
        }
        owner = _team_account(self._layout.team)
        imports: list[Settings] = [{"stream": {"account": owner, "subject": s}} for s in subscribe]
        for subject in publish:
            there = subject.replace(API_PREFIX, "$JS.API")
            renamed = {"to": subject} if there != subject else {}
            imports.append({"service": {"account": owner, "subject": there}, **renamed})
        # NATS does not forward what arrives through a service, so import signals from each user.
        imports += [
            {"stream": {"account": other.name, "subject": subject}}
            for other in everyone
            for subject in other.signals
            if self.subscribes_to(subject) and other is not self
        ]
        exports = [
            {"stream": subject, "accounts": listeners}
            for subject in self.signals
            if (
                listeners := [
                    o.name for o in everyone if o.subscribes_to(subject) and o is not self
                ]
            )
        ]
        user = {"nkey": nkey, "permissions": permissions}
        return {"users": [user], "imports": imports, "exports": exports}

    @property
    def signals(self) -> list[str]:
        return sorted(s for s in self._publish if s.startswith(self._layout.subject("signal.")))

    def subscribes_to(self, subject: str) -> bool:
        return any(subject.startswith(each.removesuffix(">")) for each in self._subscribe)

    def _consumer(self, actor: str, lane: str) -> str:
        return f"{self._use(f'inbox.{actor}')}.{lane}"

    def _use(self, subject: str) -> str:
        """Return the name of the subject's stream, and allow the check of its format."""
        stream = str(self._layout.stream(subject)["name"])
        self._publish.add(f"{API_PREFIX}.STREAM.INFO.{stream}")
        return stream


def accounts(team: str, admin_nkey: str, users: Mapping[str, Rights]) -> Settings:
    """Return all accounts. `users` is keyed by nkey. The team's has the streams and the admin."""
    everything, everyone = Layout(team).subject(">"), list(users.values())
    exports: list[Settings] = [
        {"service": "$JS.API.>", "response_type": "stream"},
        {"service": "$JS.ACK.>"},
        {"service": everything},
        {"stream": everything},
    ]
    own: Settings = {"jetstream": "enabled", "users": [{"nkey": admin_nkey}]}
    own["exports"] = [export | {"accounts": [r.name for r in everyone]} for export in exports]
    theirs = {rights.name: rights.account(nkey, everyone) for nkey, rights in users.items()}
    return {_team_account(team): own, **theirs}


def _team_account(team: str) -> str:
    return f"callboard-{team}"


def _widest(subjects: set[str]) -> list[str]:
    """Drop the subjects that a wildcard covers, since each import delivers its own copy."""
    return sorted(s for s in subjects if not any(s != o and s.startswith(o[:-1]) for o in subjects))


async def provision(
    address: str,
    team: str,
    env: Mapping[str, str],
    subjects: Iterable[str],
    lanes: Iterable[tuple[str, str]],
) -> list[str]:
    """Create the missing streams and lanes, and return the names of all the streams."""
    link, layout = Link(address, patient=False, env=env), Layout(team)
    streams = {stream["name"]: stream for stream in map(layout.stream, subjects)}
    await link.connect("provision")
    try:
        for stream in streams.values():
            # A restart would lose a stream in memory, and no actor may create it again.
            await link.ensure(stream | {"storage": "file"})
        for actor, lane in lanes:
            await Lane(link, layout, actor, lane, set()).info()
    finally:
        await link.close()
    return sorted(streams)
