import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pandas as pd
import pytest

SECRET = "my own secret"


@pytest.mark.parametrize("keeps", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_serves_until_sigterm_and_leaves_records_for_a_report(cli, chat_folder, keeps):
    options = [f"target.path={chat_folder}", "drafter=ngram", "costs=m1-max", "port=0"]
    options += ["output_dir=served", *(["serve.keep_text=true"] if keeps else [])]
    command = [sys.executable, "-m", "specdec", "serve", *options]
    home = str(chat_folder.parent)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HOME": home}, **pipes) as process:
        try:
            url, body = process.stdout.readline().split()[-1], {"prompt": SECRET, "max_tokens": 9}
            body |= {"ignore_eos": True, "n": 2}
            reply = httpx.post(f"{url}/completions", json=body, trust_env=False, timeout=60)
        finally:
            process.send_signal(signal.SIGTERM)
        log = process.stderr.read()
    assert (reply.status_code, process.returncode) == (200, 0)
    files = [file.read_text() for file in Path("served").rglob("*.*")]
    assert not any(home in text for text in (log, reply.text, *files))

    lines = list(map(json.loads, Path("served/start-1/requests.jsonl").read_text().splitlines()))
    assert [len(line["token_seconds"]) for line in lines] == [9, 9]
    assert {"prompt", "text", "tokens"} & lines[0].keys() == (
        {"prompt", "text", "tokens"} if keeps else set()
    )
    assert any(SECRET in text for text in (log, *files)) == keeps
    assert cli("report", "runs=served", defaults=False).status == 0
    (row,) = pd.read_csv("served/report/served.csv").to_dict("records")
    assert (row["Answers"], row["Unfinished"]) == (2, 0)
    assert "holds another kind of job" in cli("run", "output_dir=served").err


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("host=0.0.0.0", "Other machines could reach"),
        ("port=70000", "port must be"),
        ("serve.keep_text=true", "Give an output_dir"),
        ("grammar.regex=a", "response_format"),
    ],
)
def test_bad_options_are_refused_before_it_listens(cli, monkeypatch, word, cause):
    monkeypatch.delenv("SPECDEC_API_KEY", raising=False)
    done = cli("serve", word)
    assert (done.status, done.err.count("\n"), cause in done.err) == (1, 1, True)


def test_a_config_file_cannot_open_it_to_all(cli):
    options = cli("serve", "--cfg=job").out.replace("allow_no_key: false", "allow_no_key: true")
    Path("open.yaml").write_text(options)
    assert "Type it yourself" in cli("serve", "open.yaml", "port=70000", defaults=False).err
