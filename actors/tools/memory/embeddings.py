"""Text as vectors, from a model that runs here or from an OpenAI-compatible endpoint."""

import os
import threading
from functools import cache
from typing import TYPE_CHECKING, Protocol, TypeAlias
from urllib.parse import parse_qsl, urlsplit

import msgspec

from callboard.actors.models.address import Address, address_of, bad_url, missing_key
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import ToolSetup
from callboard.contracts.errors import ToolError
from callboard.contracts.team import EmbeddingsSpec, ModelSpec
from callboard.contracts.values import suggestion

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
ENDPOINT_SECONDS = 60
Vector: TypeAlias = list[float]
_loading = threading.Lock()


class Embedder(Protocol):
    name: str

    async def embed(self, texts: list[str], *, query: bool = False) -> list[Vector]:
        """A vector for each text. Some models treat a query differently from a passage."""


class LocalEmbedder:
    def __init__(self, setup: ToolSetup, name: str) -> None:
        """Blocks, and downloads the model on first use."""
        setup.require("memory", "fastembed")
        self.name = name
        with _loading:
            if name not in (known := _local_models()):
                hint = suggestion(name, known)
                raise setup.error(f"names {name}, which fastembed does not have. {hint}")
            try:
                self._model = _load(name)
            except Exception as error:
                problem = f"cannot load {name}. Its first use needs huggingface.co. {error}"
                raise setup.error(problem) from None

    async def embed(self, texts: list[str], *, query: bool = False) -> list[Vector]:
        embed = self._model.query_embed if query else self._model.passage_embed
        return await in_thread(lambda: [vector.tolist() for vector in embed(texts)])


@cache
def _local_models() -> set[str]:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    known = {model["model"] for model in TextEmbedding.list_supported_models()}
    if DEFAULT_MODEL not in known:
        source = ModelSource(hf=DEFAULT_MODEL)
        TextEmbedding.add_custom_model(DEFAULT_MODEL, PoolingType.MEAN, True, source, dim=384)
    return known | {DEFAULT_MODEL}


@cache
def _load(name: str) -> "TextEmbedding":
    from fastembed import TextEmbedding
    from huggingface_hub.constants import HF_HOME

    # fastembed's own default is the temporary folder, which is shared and gets emptied.
    folder = os.environ.get("FASTEMBED_CACHE_PATH") or os.path.join(HF_HOME, "fastembed")
    return TextEmbedding(name, cache_dir=folder)


class _Item(msgspec.Struct):
    embedding: Vector
    index: int = 0


class _Reply(msgspec.Struct):
    data: list[_Item]


class EndpointEmbedder:
    def __init__(self, name: str, address: Address) -> None:
        """Blocks, to import the SDK."""
        import openai

        class Client(openai.AsyncOpenAI):
            @property
            def default_headers(self) -> dict[str, str | openai.Omit]:
                """Omit the SDK's headers from the environment, which must go only to OpenAI."""
                return {"Content-Type": "application/json"}

        self.name, self._address = name, address
        self._client = Client(
            api_key="unused",
            base_url=address.shown,
            default_query=dict(parse_qsl(urlsplit(address.base_url).query)),
            max_retries=0,
            timeout=ENDPOINT_SECONDS,
        )
        self._create = self._client.embeddings.with_raw_response.create
        self._headers: dict[str, str | openai.Omit] = {
            "Authorization": openai.omit,
            **address.headers,
        }

    async def embed(self, texts: list[str], *, query: bool = False) -> list[Vector]:
        where = f"The embeddings endpoint {self._address.shown}"
        try:
            reply = msgspec.json.decode(await self._post(texts, where), type=_Reply)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"{where} did not answer with embeddings: {error}") from None
        vectors = [item.embedding for item in sorted(reply.data, key=lambda item: item.index)]
        if (
            len(vectors) != len(texts)
            or len(set(map(len, vectors))) > 1
            or not all(map(any, vectors))
        ):
            raise ConnectionError(f"{where} did not give one usable vector for each text.")
        return vectors

    async def _post(self, texts: list[str], where: str) -> bytes:
        import openai

        try:
            response = await self._create(
                model=self.name, input=texts, encoding_format="float", extra_headers=self._headers
            )
        except openai.APIConnectionError:
            raise ConnectionError(f"{where} cannot be reached.") from None
        except openai.APIStatusError as error:
            status, body = error.status_code, " ".join(error.response.text.split())
            if self._address.key:
                body = body.replace(self._address.key, "[key]")
            message = f"{where} answered {status}: {body[:300]}"
            if status in (400, 413, 422):
                raise ToolError(message) from None
            raise ConnectionError(message) from None
        return response.content

    async def close(self) -> None:
        await self._client.close()


async def open_embedder(setup: ToolSetup) -> Embedder:
    spec, env = setup.spec.embeddings or EmbeddingsSpec(), setup.team.env
    if not (model := spec.name):
        return await in_thread(lambda: LocalEmbedder(setup, spec.local or DEFAULT_MODEL))
    endpoint = ModelSpec(name=model, base_url=spec.base_url, api_key_env=spec.api_key_env)
    address = address_of(endpoint, env)
    if error := bad_url(model, address) or missing_key(model, endpoint, env):
        raise error
    embedder = await in_thread(lambda: EndpointEmbedder(model, address))
    setup.resources.push_async_callback(embedder.close)
    return embedder
