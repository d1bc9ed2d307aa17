"""One server on loopback that answers the real clients of the Hugging Face Hub and of ModelScope."""

import hashlib
import threading
from contextlib import contextmanager

from flask import Flask, request
from werkzeug.serving import make_server

from tests.store import QuietHandler


def commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub:
    """`models` maps an id to its branches, and each of those to its files' contents."""

    def __init__(self):
        self.models, self.gated, self.requests, self.downloads, self.is_down = {}, set(), [], [], False
        self.app = app = Flask(__name__)
        app.before_request(self.note)
        app.get("/api/models/<owner>/<name>")(self.describe)
        app.get("/api/models/<owner>/<name>/revision/<revision>")(self.describe)
        app.get("/<owner>/<name>/resolve/<revision>/<path:file>")(self.resolve)
        app.get("/api/v1/models/<owner>/<name>/repo/files")(self.list_for_modelscope)
        app.get("/api/v1/models/<owner>/<name>/repo")(self.send_for_modelscope)

    def publish(self, name, folder, branch="main"):
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        self.models.setdefault(name, {})[branch] = files
        return commit(files)

    def note(self):
        self.requests.append(request.path)
        return ("", 503) if self.is_down else None

    def files(self, owner, name, revision):
        branches = self.models.get(f"{owner}/{name}", {})
        return (branches | {commit(files): files for files in branches.values()}).get(revision)

    def describe(self, owner, name, revision="main"):
        if f"{owner}/{name}" not in self.models:
            return "", 401, {"X-Error-Code": "RepoNotFound"}
        if (files := self.files(owner, name, revision)) is None:
            return "", 404, {"X-Error-Code": "RevisionNotFound"}
        return {"id": f"{owner}/{name}", "sha": commit(files), "siblings": [{"rfilename": file} for file in files]}

    def resolve(self, owner, name, revision, file):
        if f"{owner}/{name}" in self.gated:
            return "", 401, {"X-Error-Code": "GatedRepo"}
        files = self.files(owner, name, revision)
        self.downloads += [file] * (request.method == "GET")
        return files[file], {"X-Repo-Commit": commit(files), "ETag": hashlib.sha256(files[file]).hexdigest()}

    def list_for_modelscope(self, owner, name):
        if (files := self.files(owner, name, request.args["Revision"])) is None:
            return {"Code": 10010205001, "Message": "not found", "Success": False}, 404
        listed = [
            {"Path": file, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
            for file, content in files.items()
        ]
        return {"Code": 200, "Success": True, "Data": {"Files": listed}}

    def send_for_modelscope(self, owner, name):
        self.downloads += [request.args["FilePath"]] * (request.method == "GET")
        return self.files(owner, name, request.args["Revision"])[request.args["FilePath"]]


@contextmanager
def serving_hubs(monkeypatch, tmp_path):
    hub = Hub()
    server = make_server("127.0.0.1", 0, hub.app, threaded=True, request_handler=QuietHandler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    hub.endpoint = f"http://127.0.0.1:{server.port}"
    variables = {
        "TUNEBOOK_CACHE": tmp_path / "cache",
        "HF_ENDPOINT": hub.endpoint,
        "HF_HUB_CACHE": tmp_path / "hub-cache",
        "HF_TOKEN": "dummy",
        "MODELSCOPE_ENDPOINT": hub.endpoint,
        "MODELSCOPE_CACHE": tmp_path / "modelscope-cache",
        "MODELSCOPE_HOME": tmp_path / "modelscope",
        "MODELSCOPE_API_TOKEN": "dummy",
        "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    # The clients have read the variables already.
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.endpoint)
    template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(variables["HF_HUB_CACHE"]))
    monkeypatch.setattr("modelscope_hub.config._default_config", None)
    try:
        yield hub
    finally:
        server.shutdown()
        server.server_close()
