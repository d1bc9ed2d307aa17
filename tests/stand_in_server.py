"""An OpenAI-compatible server on loopback, which answers as a test says."""

import base64
import contextlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from PIL import Image


def completion(text, finish_reason="stop", **message):
    return 200, {"choices": [{"message": {"content": text, **message}, "finish_reason": finish_reason}]}


def images_in(request):
    parts = [part for message in request["messages"] for part in message["content"] if "image_url" in part]
    return [Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2]))) for part in parts]


@contextlib.contextmanager
def stand_in_server(answer, models=("mine",)):
    """`answer` takes a request, and returns a status, a body and any headers, or None to drop the connection."""
    seen, lock = SimpleNamespace(requests=[], keys=set(), now=0, most_at_once=0), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body, headers=None):
            seen.keys.add(self.headers["Authorization"])
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            self.send(200 if self.path == "/v1/models" else 404, {"data": [{"id": name} for name in models]})

        def do_POST(self):
            assert self.path == "/v1/chat/completions"
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                seen.requests.append(request)
                seen.now += 1
                seen.most_at_once = max(seen.most_at_once, seen.now)
            reply = answer(request)
            with lock:
                seen.now -= 1
            if reply:
                self.send(*reply)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        seen.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield seen
        finally:
            server.shutdown()
