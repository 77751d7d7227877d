"""Runs a model with mistral.rs. Everything here blocks."""

import json
from collections.abc import Generator, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import mistralrs

from callboard.actors.models.local import images
from callboard.actors.models.local.chat import Prompt, escape_special_tokens
from callboard.actors.models.local.server import Piece
from callboard.contracts.errors import CallboardError

QUANTIZATION = "Q8_0"
# A cached prefix saves processing an agent's instructions again. Its attention cache costs
# 0.2 MB a token for a model of 1.7B parameters.
CACHED_PREFIXES = 4


class Engine:
    def __init__(self, folder: Path) -> None:
        library: Any = mistralrs  # Its stubs give its enums and variants the wrong constructors.
        try:
            self._takes_images = images.takes_images(folder)
            kind = library.Which.MultimodalPlain if self._takes_images else library.Which.Plain
            with TemporaryDirectory() as scratch:
                files = images.without_enlarging(folder, Path(scratch))
                self._runner: mistralrs.Runner = library.Runner(
                    which=kind(model_id=str(files), dtype=library.ModelDType.F16),
                    in_situ_quant=QUANTIZATION,
                    prefix_cache_n=CACHED_PREFIXES,
                    token_source="none",
                )
        except BaseException as error:  # A panic in Rust is not an Exception.
            raise CallboardError(
                "model_unsupported",
                f"Cannot load the model in {folder}: {error}\n"
                "Choose a chat model that mistral.rs supports, and that fits in memory.",
            ) from error
        added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", [])
        self._special_tokens = [token["content"] for token in added if token["special"]]

    def generate(self, prompt: Prompt) -> Generator[Piece]:
        """The reply, piece by piece. Closing the generator stops the model."""
        request = mistralrs.ChatCompletionRequest(
            model="default",
            messages=[
                turn | {"content": self._content(turn["content"], prompt.images.get(index, []))}
                for index, turn in enumerate(prompt.messages)
            ],
            grammar=prompt.grammar,
            grammar_type="lark" if prompt.grammar else None,
            enable_thinking=prompt.thinks,
            stream=True,
            **prompt.sampling,
        )
        try:
            chunks = self._runner.send_chat_completion_request(request)
            for chunk in cast("Iterator[mistralrs.ChatCompletionChunkResponse]", chunks):
                choice, usage = chunk.choices[0], chunk.usage
                yield Piece(
                    choice.delta.content or "",
                    choice.finish_reason,
                    usage.prompt_tokens if usage else 0,
                    usage.completion_tokens if usage else 0,
                )
        except ValueError as error:
            raise self._explain(str(error)) from error

    def _content(self, text: str, shown: list[str]) -> Any:
        text = escape_special_tokens(text, self._special_tokens)
        if not shown:
            return text
        if not self._takes_images:
            raise CallboardError("invalid_request", "This model does not support image input.")
        try:
            urls = [images.normalized(image) for image in shown]
        except ValueError as error:
            raise CallboardError("invalid_request", f"Cannot read an image: {error}.") from error
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return [*parts, {"type": "text", "text": text}]

    def _explain(self, error: str) -> CallboardError:
        if "sequence length is greater" in error:
            return CallboardError(
                "context_length_exceeded",
                f"This model's maximum context length is {self._runner.max_sequence_length()} "
                "tokens, and the messages are longer. Shorten them, or choose another model.",
            )
        if "Invalid grammar" in error:
            return CallboardError(
                "invalid_request", f"A local model cannot follow this schema. Simplify it. {error}"
            )
        return CallboardError("server_error", f"The local model failed: {error}")
