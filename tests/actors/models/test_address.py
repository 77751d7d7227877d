import pytest

from callboard.actors.models.address import Address, bad_url


@pytest.mark.parametrize(
    "url",
    [
        "https://hub.test/user/ann@mail.test/proxy/8000/v1",
        "https://gateway.test/v1/@vendor/model",
        "http://[::1]:8000/to/https://upstream.test/v1",
    ],
)
def test_nothing_in_a_path_can_send_the_key_to_another_host(url):
    assert Address(url).url == f"{url}/chat/completions"
    assert Address(url.replace("://", "://me:hush@", 1) + "?key=hush").shown == url


@pytest.mark.parametrize("login", ["me:hu/sh", "me:hu?sh", "me:hu#sh", "me:hu[sh"])
def test_a_password_that_spoils_the_url_is_not_quoted(login):
    error = bad_url("m", Address(f"http://{login}@host.test/v1?key=hush"))
    assert "'http://host.test/v1', which is not an HTTP URL" in error.message
