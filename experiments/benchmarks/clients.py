"""Runs a loop of three tool calls from each agent library, against a local server that it starts.

The libraries have an environment of their own:

    python -m venv build/clients
    build/clients/bin/pip install openai-agents anthropic langchain-openai \\
        "pydantic-ai-slim[openai]" "litellm[proxy]"
    build/clients/bin/python experiments/benchmarks/clients.py

The server is `scripted_server.py`, or any other that follows `--`, such as
`-- .venv/bin/specdec serve target.path=MODEL port=0`.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

SCRIPTED = [".venv/bin/python", "-m", "experiments.benchmarks.scripted_server"]
# No tracing, no telemetry, and no list from the web. The libraries read these at import.
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "LITELLM_MODE": "PRODUCTION",  # or it would read a .env file
    "LITELLM_TELEMETRY_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
KEY = "sk-local-test"
TASK = "Open box 1, and follow what each box says, one box at a time. Then tell me what you found."
BOXES = {1: "Now open box 7.", 7: "Now open box 4.", 4: "It holds emeralds."}
SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
FUNCTION = {"name": "open_box", "description": "Opens a box.", "parameters": SCHEMA}
MAX_TURNS = 6

opened: list[object] = []


class Endpoint(NamedTuple):
    url: str
    model: str
    proxy: str


def open_box(number: int) -> str:
    """Opens a box."""
    opened.append(number)
    return BOXES.get(number, "There is no such box.")


def chat_loop(ask: Callable[[list[Any]], Any]) -> str:
    """Sends each of the library's own messages back, as programs do."""
    messages: list[Any] = [{"role": "user", "content": TASK}]
    for _ in range(MAX_TURNS):
        messages.append(message := ask(messages))
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = open_box(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return str(message.content)


def with_openai(endpoint: Endpoint, stream: bool) -> str:
    import openai
    import pydantic

    arguments = pydantic.create_model("open_box", number=(int, ...), __doc__=open_box.__doc__)
    options: Any = {"model": endpoint.model, "tools": [openai.pydantic_function_tool(arguments)]}
    completions = openai.OpenAI(base_url=endpoint.url, api_key=KEY).chat.completions

    def ask(messages: list[Any]) -> Any:
        if not stream:
            return completions.parse(messages=messages, **options).choices[0].message
        with completions.stream(messages=messages, **options) as events:
            return events.get_final_completion().choices[0].message

    return chat_loop(ask)


def with_litellm(endpoint: Endpoint, stream: bool) -> str:
    import litellm

    options = {"api_base": endpoint.url, "api_key": KEY, "stream": stream}
    options["tools"] = [{"type": "function", "function": FUNCTION}]

    def ask(messages: list[Any]) -> Any:
        reply = litellm.completion(f"openai/{endpoint.model}", messages, **options)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    return chat_loop(ask)


def with_agents_sdk(endpoint: Endpoint, stream: bool, by_proxy: bool = False) -> str:
    import agents
    import openai

    client = openai.AsyncOpenAI(base_url=endpoint.proxy if by_proxy else endpoint.url, api_key=KEY)
    kind = agents.OpenAIResponsesModel if by_proxy else agents.OpenAIChatCompletionsModel
    model = kind("local" if by_proxy else endpoint.model, client)
    agent = agents.Agent(name="finder", tools=[agents.function_tool(open_box)], model=model)

    async def run() -> Any:
        if not stream:
            return await agents.Runner.run(agent, TASK)
        result = agents.Runner.run_streamed(agent, TASK)
        async for _ in result.stream_events():
            pass
        return result

    return str(asyncio.run(run()).final_output)


def with_pydantic_ai(endpoint: Endpoint, stream: bool) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=endpoint.url, api_key=KEY)
    model = OpenAIChatModel(endpoint.model, provider=provider)
    agent = Agent(model, system_prompt="Be brief.", instructions="Use tools.", tools=[open_box])

    async def run() -> Any:
        if not stream:
            return (await agent.run(TASK)).output
        async with agent.run_stream(TASK) as result:
            return await result.get_output()

    return str(asyncio.run(run()))


def with_langchain(endpoint: Endpoint, stream: bool) -> str:
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=endpoint.model, base_url=endpoint.url, api_key=KEY, streaming=stream)
    opener = tool(open_box)
    messages: list[Any] = [("user", TASK)]
    for _ in range(MAX_TURNS):
        messages.append(message := chat.bind_tools([opener]).invoke(messages))
        if not message.tool_calls:
            break
        messages += map(opener.invoke, message.tool_calls)
    return str(message.content)


def with_proxys_messages(endpoint: Endpoint, stream: bool) -> str:
    import anthropic

    client = anthropic.Anthropic(base_url=endpoint.proxy.removesuffix("/v1"), api_key=KEY)
    tools = [{"name": "open_box", "description": open_box.__doc__, "input_schema": SCHEMA}]
    messages: list[Any] = [{"role": "user", "content": TASK}]
    options = {"model": "local", "max_tokens": 1024, "tools": tools, "messages": messages}
    for _ in range(MAX_TURNS):
        if stream:
            with client.messages.stream(**options) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**options).content
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": open_box(**block.input)}
            for block in blocks
            if block.type == "tool_use"
        ]
        if not results:
            break
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return "".join(block.text for block in blocks if block.type == "text")


CLIENTS: dict[str, Callable[[Endpoint, bool], str]] = {
    "openai": with_openai,
    "agents": with_agents_sdk,
    "pydantic-ai": with_pydantic_ai,
    "litellm": with_litellm,
    "langchain": with_langchain,
    "proxy-messages": with_proxys_messages,
    "proxy-responses": lambda endpoint, stream: with_agents_sdk(endpoint, stream, by_proxy=True),
}


@contextmanager
def running(command: list[str], **options: Any) -> Iterator[Any]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def start_proxy(stack: ExitStack, url: str, model: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    params: dict[str, Any] = {"model": f"hosted_vllm/{model}", "api_base": url, "api_key": KEY}
    params["use_chat_completions_api"] = True
    models = [{"model_name": "local", "litellm_params": params}]
    config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "litellm.yaml"
    config.write_text(json.dumps({"model_list": models}))
    command = [str(Path(sys.executable).with_name("litellm")), "--config", str(config)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | {"LITELLM_MASTER_KEY": KEY}
    process = stack.enter_context(running(command, env=environment, stdout=subprocess.DEVNULL))
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return f"http://127.0.0.1:{port}/v1"
        time.sleep(0.5)
    sys.exit("LiteLLM's proxy did not start.")


def works(name: str, endpoint: Endpoint, stream: bool) -> bool:
    opened.clear()
    try:
        answer = CLIENTS[name](endpoint, stream)
    except Exception as error:
        answer = repr(error)
    is_right = opened == list(BOXES) and "emeralds" in answer.lower()
    label = f"{name}, {'streamed' if stream else 'whole'}"
    print(f"{label}: {'works' if is_right else 'FAILS'}; {opened}, {answer[:500]!r}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=CLIENTS)
    parser.add_argument("server", nargs="*", default=SCRIPTED)
    args = parser.parse_args()
    os.environ.update(OFFLINE)
    os.environ.pop("SPECDEC_API_KEY", None)
    names = args.only or list(CLIENTS)
    with ExitStack() as stack:
        server = stack.enter_context(running(args.server, stdout=subprocess.PIPE))
        url = server.stdout.readline().strip().rpartition(" ")[2]
        if not url.startswith("http://127.0.0.1:"):
            sys.exit("The server did not start on 127.0.0.1.")
        model = json.load(urllib.request.urlopen(f"{url}/models"))["data"][0]["id"]
        needs_proxy = any(name.startswith("proxy") for name in names)
        endpoint = Endpoint(url, model, start_proxy(stack, url, model) if needs_proxy else "")
        results = [works(name, endpoint, stream) for name in names for stream in (False, True)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
