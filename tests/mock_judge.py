"""A judge on loopback, as a process that can be killed. It gives 10 to a reply that has the reference answer."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-only-the-organiser-has-this"


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case = request["messages"][-1]["content"]
        parts = dict(re.findall(r"<(\w+)>\n(.*?)\n</\1>", case, re.DOTALL))
        reply, status = parts["reply"], 200
        right = parts.get("reference_answer") in re.findall(r"\d+", reply)[:1]
        verdict = reply.removeprefix("say ") if reply.startswith("say ") else f"Score: {10 * right}"
        body = {"choices": [{"message": {"role": "assistant", "content": verdict}}]}
        if self.headers["Authorization"] != f"Bearer {KEY}":
            status, body = 401, {"error": f"wrong key {self.headers['Authorization']}"}
        elif self.path != "/v1/chat/completions" or request["model"] != "mock":
            status, body = 404, {"error": "no such model"}
        elif "status " in reply:
            status = int(reply.split()[-1])
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client that is killed leaves its connections half open."""


class MockJudge:
    port = 0

    def start(self):
        """On the same port as before."""
        command = [sys.executable, "-P", __file__, str(self.port)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self._process.stdout.readline())
        self.settings = {"url": f"http://127.0.0.1:{self.port}/v1", "model": "mock"}
        return self

    def kill(self, *_):
        with self._process:
            self._process.kill()

    __enter__, __exit__ = start, kill


def have_key():
    """A step that prepares a peer."""
    os.environ["JUDGE_API_KEY"] = KEY


if __name__ == "__main__":
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    server = Server(("127.0.0.1", int(sys.argv[1])), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
