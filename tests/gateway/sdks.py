"""The providers' own SDKs, given nothing but a base URL and a key. Each call yields the text as it arrives."""

import json
import subprocess
from functools import cache
from pathlib import Path

import anthropic
import openai
from google import genai

from tests.needs import node

MESSAGES = [{"role": "user", "content": "Hi."}]


@cache
def _openai(url, key, retries):
    return openai.OpenAI(base_url=f"{url}/openai/v1", api_key=key, max_retries=retries)


@cache
def _anthropic(url, key, retries):
    return anthropic.Anthropic(base_url=f"{url}/anthropic", api_key=key, max_retries=retries)


@cache
def _google(url, key, retries):
    options = {"base_url": f"{url}/gemini"} | ({} if retries else {"retry_options": {"attempts": 1}})
    return genai.Client(api_key=key, http_options=options)


def chat(url, key, stream, retries):
    answer = _openai(url, key, retries).chat.completions.create(model="gpt-5", messages=MESSAGES, stream=stream)
    yield from (chunk.choices[0].delta.content for chunk in answer) if stream else [answer.choices[0].message.content]


def responses(url, key, stream, retries):
    answer = _openai(url, key, retries).responses.create(model="gpt-5", input="Hi.", stream=stream)
    yield from (getattr(event, "delta", "") for event in answer) if stream else [answer.output_text]


def messages(url, key, stream, retries):
    asked = {"model": "claude-opus-4-6", "max_tokens": 500, "messages": MESSAGES, "stream": stream}
    answer = _anthropic(url, key, retries).messages.create(**asked)
    yield from map(_delta_text, answer) if stream else [answer.content[0].text]


def generate_content(url, key, stream, retries):
    models, asked = _google(url, key, retries).models, {"model": "gemini-2.5-flash", "contents": "Hi."}
    for answer in models.generate_content_stream(**asked) if stream else [models.generate_content(**asked)]:
        yield answer.text


def interactions(url, key, stream, retries):
    answer = _google(url, key, retries).interactions.create(model="gemini-2.5-flash", input="Hi.", stream=stream)
    yield from map(_delta_text, answer) if stream else [answer.output_text]


def _delta_text(event):
    return getattr(getattr(event, "delta", None), "text", "")


PYTHON = {call.__name__: call for call in (chat, responses, messages, generate_content, interactions)}


class Node:
    """One process, which makes one call at a time."""

    def __init__(self):
        command = [node(), Path(__file__).with_suffix(".mjs"), node().parents[1] / "sdks"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={})

    def call(self, api, url, key, stream, retries):
        asked = {"api": api, "url": url, "options": {"apiKey": key, "maxRetries": retries}, "stream": stream}
        print(json.dumps(asked), file=self.process.stdin, flush=True)
        while "end" not in (said := json.loads(self.process.stdout.readline())):
            if "error" in said:
                raise RuntimeError(said["error"])
            yield said.get("text")
