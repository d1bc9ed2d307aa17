"""An S3 server on loopback."""

import threading
from contextlib import contextmanager

import fsspec
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

from tunebook.sources import remote
from tunebook.training.uploads import bucket


class QuietHandler(WSGIRequestHandler):
    def log(self, *args):
        pass


class Store:
    """moto's S3 behind a switch: from the first upload whose path holds `fail_from`, `failures` requests fail."""

    def __init__(self):
        self.app = DomainDispatcherApplication(create_backend_app)
        self.fail_from, self.failures, self.is_down, self.requests = None, 0, False, []
        self.is_out = lambda: False
        self.ignored_parameters = ()

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append((method, path))
        asked = environ["QUERY_STRING"].split("&")
        environ["QUERY_STRING"] = "&".join(each for each in asked if each.split("=")[0] not in self.ignored_parameters)
        if self.fail_from and method == "PUT" and self.fail_from in path:
            self.fail_from, self.is_down = None, True
        if self.is_out() or (self.is_down and self.failures):
            self.failures -= 1
            start_response("503 Service Unavailable", [("Content-Length", "0"), ("Connection", "close")])
            return [b""]
        return self.app(environ, start_response)


@contextmanager
def serving_s3(monkeypatch, tmp_path):
    store = Store()
    server = make_server("127.0.0.1", 0, store, threaded=True, request_handler=QuietHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    variables = {"S3_ENDPOINT": endpoint, "AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    variables |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (variables | {"TUNEBOOK_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(remote, "SECONDS_BEFORE_RETRY", (0.01, 0.01))
    monkeypatch.setattr(bucket, "SECONDS_BETWEEN_RENEWALS", 0.2)

    store.bucket = f"bucket-{server.port}"
    store.files = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)
    store.files.mkdir(store.bucket)
    try:
        yield store
    finally:
        server.shutdown()
