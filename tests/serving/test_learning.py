import signal
import subprocess
import sys
from pathlib import Path
from threading import Event

import httpx
import pytest
from support.servers import serving, wait_for

import specdec
from drafters import MtpDrafter, NgramDrafter
from specdec.training.shards import Shard


class Studious(NgramDrafter):
    """It would learn for ever."""

    def __init__(self):
        super().__init__()
        self.is_learning, self.drafted_while_learning = Event(), False

    def propose(self, state, width):
        self.drafted_while_learning |= self.is_learning.is_set()
        return super().propose(state, width)

    def learn(self, is_needed):
        self.is_learning.set()
        wait_for(is_needed)
        self.is_learning.clear()


def test_learning_gives_way_to_a_request_and_to_a_stop(model):
    with serving(model, drafter := Studious()) as server:
        for _ in range(2):
            assert drafter.is_learning.wait(60)
            assert server.complete("abab", max_tokens=6).choices
        assert drafter.is_learning.wait(60)
    assert not drafter.drafted_while_learning


def test_a_failure_to_learn_ends_only_the_learning(model):
    calls = []
    drafter = type("Failing", (NgramDrafter,), {"learn": lambda *_: calls.append(0) or 1 / 0})()
    with serving(model, drafter) as server:
        wait_for(lambda: calls)
        assert server.complete("abab", max_tokens=6).choices
    assert calls == [0]


@pytest.mark.parametrize("keeps", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_only_if_asked_it_keeps_what_a_drafter_can_learn_from(cli, chat_folder, model, keeps):
    brief = {"max_tokens": 4, "epochs": 1, "evaluations": 1}
    specdec.train(MtpDrafter(), model, ["a", "b"], "first", **brief)
    options = [f"target.path={chat_folder}", "drafter=mtp", "drafter.path=first", "gate=fixed"]
    options += ["drafter.online.batch_tokens=4", "costs=m1-max", "port=0", "output_dir=served"]
    options += [f"serve.keep_text={keeps}", f"serve.keep_learned={keeps}"]
    chats = [[{"role": "user", "content": text}] for text in ("one", "twö", "one")]
    command = [sys.executable, "-m", "specdec", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = f"{process.stdout.readline().split()[-1]}/chat/completions"
            for chat in chats:
                body = {"messages": chat, "max_tokens": 9}
                httpx.post(url, json=body, trust_env=False, timeout=60).raise_for_status()
        finally:
            process.send_signal(signal.SIGTERM)
    assert Path("served/start-1/online-drafter/mtp.safetensors").exists() == keeps

    done = cli("train", options[0], "drafter=mtp", "data.path=served", "output_dir=tuned")
    if keeps:
        prompts = [e.tokens[: e.prompt_length] for e in Shard(Path("tuned/answers/00000")).read()]
        assert sorted(prompts) == sorted(map(model.encode, chats[:2]))
    else:
        assert "serve.keep_text=true" in done.err
