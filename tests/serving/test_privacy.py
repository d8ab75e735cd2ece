"""No reply tells of another client's text or of the owner's folders."""

import logging

import pytest
from support.servers import serving

from specdec.serving.privacy import LINES_A_MINUTE, LogFilter, without_folders

TEXT = [5] * 300
GIF = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


def reused(server, prompt, **options):
    return server.complete(
        prompt, max_tokens=1, **options
    ).usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize(
    "sign", ["user", "safety_identifier", "prompt_cache_key", "cache_salt", "key"]
)
def test_clients_that_differ_share_no_prefix(server, sign):
    def ask(name):
        if sign == "key":
            return reused(server, TEXT, extra_headers={"Authorization": f"Bearer {name}"})
        return reused(server, TEXT, extra_body={sign: name})

    assert [ask(name) > 0 for name in ("ann", "bob", "ann")] == [False, False, True]


def test_a_model_is_named_without_its_folder(model, chat_folder):
    image = {"type": "image_url", "image_url": {"url": GIF}}
    chat = {"messages": [{"role": "user", "content": [image]}]}
    with serving(model) as server:
        name = chat_folder.name
        assert server.client.models.retrieve(name).id == server.chat(model=name).model == name
        paths = ("/metrics", "/v1/models", "/v1/models/other")
        texts = [server.http.get(path).text for path in paths]
        texts.append(server.http.post("/v1/chat/completions", json=chat).text)
    assert all(name in text and str(chat_folder.parent) not in text for text in texts)


def test_an_error_names_no_other_folder_either():
    text = "Cannot read /mnt/ann/drafter/config.json, '~/a/b.png' or owner/model at http://x/y/z"
    expected = "Cannot read config.json, 'b.png' or owner/model at http://x/y/z"
    assert without_folders(text, "owner/model") == expected


def test_the_log_has_no_home_and_a_bounded_number_of_lines(monkeypatch, caplog):
    monkeypatch.setenv("HOME", "/home/ann")
    monkeypatch.setattr("specdec.serving.privacy.monotonic", lambda: 0)
    (log := logging.getLogger("a server")).addFilter(LogFilter())
    for _ in range(100):
        log.error("In %s", "/home/ann/a", exc_info=OSError("/home/ann/b"))
    assert [record.message for record in caplog.records] == [
        "In ~/a\nOSError: ~/b"
    ] * LINES_A_MINUTE
