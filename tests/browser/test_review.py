"""The review page in Chromium, from the keyboard, as a file."""

import json
import shutil

import pytest

from tests.helpers import Recipe, noise, read_lines
from tests.stand_in_server import completion, stand_in_server

playwright = pytest.importorskip("playwright.sync_api", reason="`nox -s browser` installs it")

HOSTILE = "</textarea><script>document.title = 'run'</script>"
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
        "total": {"type": "number"},
        "note": {"type": "string"},
    },
    "required": ["shop", "total"],
}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


def answer(_request):
    pieces = {'{"shop": {"name":': 0, f" {json.dumps(HOSTILE)}": 0, '}, "total":': 0, " 4.50": -1, "}": 0}
    status, body = completion("".join(pieces))
    body["choices"][0]["logprobs"] = {"content": [{"token": token, "logprob": own} for token, own in pieces.items()]}
    return status, body


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser.new_page()
        browser.close()


def test_edits_survive_a_reload_and_are_saved_as_training_rows(page, tmp_path):
    vlm, faults = Recipe("any_vlm"), []
    for number in range(3):
        noise(tmp_path / f'pool/"{number}" <b>.png', 64, 64, number)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = ["--load", "tiny", "--schema", tmp_path / "schema.json"]
    with stand_in_server(answer) as server:
        vlm("review", flags, "--images", tmp_path / "pool", "--server", server.url, "--save", tmp_path / "next")
    page.on("pageerror", faults.append)
    page.goto((tmp_path / "next/review.html").as_uri())

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press("Control+a")  # The doubtful total has the focus.
    page.keyboard.type("12,50")
    press("Control+Enter")
    assert page.inner_text("#status") == "0 of 3 checked"
    press("Control+a")
    page.keyboard.type("12.50")
    press("Tab")
    page.keyboard.type('Café "007"')
    press("Control+Enter", "Alt+ArrowDown", "Control+Enter")
    page.reload()
    assert page.inner_text("#status") == "2 of 3 checked" and page.title() == "Review" and not faults
    with page.expect_download() as download:
        press("Control+s")
    download.value.save_as(saved := tmp_path / "elsewhere/reviewed.jsonl")

    first, last = read_lines(saved)
    assert first["text"] == {"shop": {"name": HOSTILE}, "total": 12.5, "note": 'Café "007"'}
    assert last == {"image": str(tmp_path / 'pool/"2" <b>.png'), "text": {"shop": {"name": HOSTILE}, "total": 4.5}}
    printed = vlm("check", flags, "--data-path", saved)
    assert '"total": 12.50' in printed and '"total": 4.50' in printed and "no bad rows" in printed
