"""A console that runs as a user runs it, and plain requests to it."""

import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from tests.commands import COMMAND


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict


class NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_):
        return None


class Console(NamedTuple):
    address: str  # as it was printed
    process: psutil.Popen

    @property
    def origin(self):
        return "://".join(urllib.parse.urlsplit(self.address)[:2])

    @property
    def token(self):
        return self.address.partition("token=")[2]

    def ask(self, path="/", form=None, *, with_token=True, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"Authorization": f"Bearer {self.token}"} if with_token and self.token else {}
        body = None if form is None else urllib.parse.urlencode(form, doseq=True).encode()
        opener = urllib.request.build_opener(NoRedirects, urllib.request.ProxyHandler({}))
        try:
            answer = opener.open(urllib.request.Request(self.origin + path, body, headers), timeout=120)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return Answer(answer.status, answer.read().decode(), answer.headers)


@contextmanager
def console(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
    try:
        address = process.stdout.readline().strip()
        assert address, process.stderr.read()
        yield Console(address, process)
    finally:
        process.terminate()
        assert "Traceback" not in (errors := process.communicate(timeout=30)[1]), errors
