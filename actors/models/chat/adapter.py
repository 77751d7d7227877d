"""Chat Completions, as OpenAI and most other servers speak it."""

from callboard.actors.models.adapter import Adapter, Provider
from callboard.actors.models.chat import replies, requests

CHAT = Adapter(
    provider=Provider(
        "https://api.openai.com/v1",
        base_url_env="OPENAI_BASE_URL",
        key_env="OPENAI_API_KEY",
        header_envs={"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"},
    ),
    path="/chat/completions",
    headers=lambda key: {"Authorization": f"Bearer {key}"} if key else {},
    options=requests.OPTIONS,
    prepare=requests.prepare,
    error_in=replies.error_in,
    new_stream=replies.StreamedCompletion,
    stream_end_marker="[DONE]",
    read_reply=replies.read_reply,
    unsupported_in=requests.unsupported_in,
)
