"""Headless Chromium, driven over a pair of pipes by the DevTools protocol. It opens no port and resolves no name."""

import json
import select
import shutil
import subprocess
from contextlib import contextmanager

import pytest

PROGRAMS = ("chromium-headless-shell", "chromium", "google-chrome")
FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # It needs privileges that a container lacks, and the page is our own.
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
COMPLAINTS = ("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown", "Page.javascriptDialogOpening")


class Browser:
    """One tab."""

    def __init__(self, process, log):
        self.process, self.log = process, log
        self.unread, self.events, self.calls, self.session = b"", [], 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Log", "Network", "Page", "Runtime"):
            self.call(f"{domain}.enable")

    @property
    def complaints(self):
        """Script errors, dialogs, and all that the console shows, such as what the page's security policy refuses."""
        return [event for event in self.events if event["method"] in COMPLAINTS]

    @property
    def requests(self):
        sent = (event for event in self.events if event["method"] == "Network.requestWillBeSent")
        return [event["params"]["request"]["url"] for event in sent]

    def receive(self):
        while b"\0" not in self.unread:
            ready, _, _ = select.select([self.process.stdout], [], [], 60)
            data = self.process.stdout.read(1 << 16) if ready else b""
            assert data, f"the browser does not answer: {self.complaints}\n{self.log.read_text()}"
            self.unread += data
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **params):
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def load(self, path):
        self.call("Page.setLifecycleEventsEnabled", enabled=True)
        loaded = {"name": "load", "loaderId": self.call("Page.navigate", url=path.as_uri())["loaderId"]}
        while not any(loaded.items() <= event["params"].items() for event in self.events):
            self.receive()

    def evaluate(self, expression, width):
        """The value of JavaScript in a window this wide. The page's security policy does not apply to it."""
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False)
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"]["value"]


@contextmanager
def open_browser(folder):
    program = next(filter(shutil.which, PROGRAMS), None)
    if not program:
        pytest.skip("needs Chromium: run `scripts/system-packages browser`")
    log = folder / "browser.log"
    redirected = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]  # It talks on descriptors 3 and 4.
    command = [*redirected, program, *FLAGS, f"--user-data-dir={folder / 'browser'}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, **pipes) as process:
        try:
            yield Browser(process, log)
            process.stdin.close()  # That ends it.
            process.wait(timeout=60)
        finally:
            process.kill()
