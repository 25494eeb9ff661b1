"""Runs `vllm serve` on loopback, for a checkpoint that has the tiny tokenizer."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request

from tests.in_vllm.engines import ENGINE, NEW_TOKENS, TOP


@contextlib.contextmanager
def serving(folder, *flags):
    # It stays bound, so no other program is given this port while the server starts.
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        server = Server(placeholder.getsockname())
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *flags]
        command += ["--enforce-eager", "--host", "127.0.0.1", "--port", str(server.address[1])]
        for name, value in ENGINE.items():
            command += [f"--{name}", value if isinstance(value, str) else json.dumps(value)]
        with subprocess.Popen(command) as process:
            try:
                while not server.is_listening():
                    assert process.poll() is None, "the server has exited"
                    time.sleep(0.5)
                yield server
            finally:
                process.terminate()


class Server:
    def __init__(self, address):
        self.address = address

    def is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(self.address) == 0

    def post(self, route, body, **headers):
        request = urllib.request.Request(
            "http://{}:{}/".format(*self.address) + route,
            json.dumps(body).encode(),
            {"Content-Type": "application/json"} | headers,
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read() or "null")

    def complete(self, prompt, **headers):
        """Returns an answer, as `mean_gap` takes it."""
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": TOP}
        reply = self.post("v1/completions", body | {"ignore_eos": True}, **headers)
        answer = reply["choices"][0]["logprobs"]

        def number(word):
            return int(word.strip().removeprefix("w"))

        steps = [{number(w): value for w, value in step.items()} for step in answer["top_logprobs"]]
        return prompt, list(map(number, answer["tokens"])), steps
