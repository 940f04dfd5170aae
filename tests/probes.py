"""Requests to a program's health and metrics endpoints, as a kubelet makes them."""

from http.client import HTTPConnection


def fetched(port, path):
    """The status and the text, or 0 while nothing listens."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return (response := connection.getresponse()).status, response.read().decode()
    except ConnectionError:
        return 0, ""
    finally:
        connection.close()
