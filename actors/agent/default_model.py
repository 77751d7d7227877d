"""The model of function agents that name none. Most never call it, so it must cost them nothing."""

from collections.abc import Callable, Mapping

from callboard.actors.definition import Definition
from callboard.actors.models.base import ModelClient
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest


class OpenedOnUse:
    """A ModelClient. It shares the one in `opened`, if a model agent here has opened one."""

    def __init__(self, name: str, team: Definition, opened: Mapping[str, ModelClient]) -> None:
        self._name, self._team, self._opened = name, team, opened
        self._own: ModelClient | None = None

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        if not (model := self._own or self._opened.get(self._name)):
            from callboard.actors.models.endpoint import Endpoint

            name, team = self._name, self._team
            model = self._own = Endpoint(name, team.spec.models[name], team.env, team.base)
        return await model.complete(request, on_text)

    async def close(self) -> None:
        if self._own:
            await self._own.close()
