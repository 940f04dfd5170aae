"""A Kubernetes API client, for one namespace's Experiments, and the Secrets and claims of the chart's Jobs."""

import base64
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes.aio import client, config, watch

from fedcore.core.errors import FedcoreError, InputError
from fedcore.kube.resource import GROUP, PLURAL, VERSION, Resource
from fedcore.kube.status import Event, Status, timestamp

REQUEST_TIMEOUT = 20.0  # seconds
WATCH_FOR = 300  # seconds, so that a connection that has died silently is noticed
MAX_EVENT_LENGTH = 1000
MERGE = {"_content_type": "application/merge-patch+json"}
ADVICE = {
    401: "Check the operator's credentials.",
    403: "Give the operator the Role in k8s/operator-role.yaml.",
    404: "Is k8s/crd.yaml applied?",
}


class ApiError(FedcoreError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Experiments:
    """The Experiments of one namespace. A write fails if its resource has changed since it was read."""

    def __init__(self, api: Any, namespace: str) -> None:
        self._custom, self._core = client.CustomObjectsApi(api), client.CoreV1Api(api)
        self._namespace, self._where = namespace, (GROUP, VERSION, namespace, PLURAL)
        self.unready_reason: str | None = "It has not listed the Experiments yet."

    async def changed_names(self) -> AsyncIterator[str]:
        """Yields every Experiment's name, and then each as it changes. It ends when the watch does."""
        try:
            with _as_api_errors():
                method = self._custom.list_namespaced_custom_object
                listed = await method(*self._where, _request_timeout=REQUEST_TIMEOUT)
                self.unready_reason = None
                for item in listed["items"]:
                    yield item["metadata"]["name"]
                async with watch.Watch().stream(
                    method,
                    *self._where,
                    resource_version=listed["metadata"]["resourceVersion"],
                    timeout_seconds=WATCH_FOR,
                    _request_timeout=WATCH_FOR + REQUEST_TIMEOUT,
                ) as changes:
                    async for change in changes:
                        if isinstance(change, dict):  # a line that was cut short stays text
                            yield change["raw_object"]["metadata"]["name"]
        except ApiError as error:
            self.unready_reason = str(error)
            raise

    async def get(self, name: str) -> Resource | None:
        try:
            return await self._call(self._custom.get_namespaced_custom_object, name)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def set_finalizers(self, resource: Resource, finalizers: list[str]) -> Resource:
        patch = {"metadata": {"finalizers": finalizers, "resourceVersion": resource.metadata["resourceVersion"]}}
        return await self._call(self._custom.patch_namespaced_custom_object, resource.name, patch, **MERGE)

    async def set_status(self, resource: Resource, status: Status) -> None:
        changed = resource.content | {"status": status.as_written()}
        await self._call(self._custom.replace_namespaced_custom_object_status, resource.name, changed)

    async def record(self, resource: Resource, event: Event) -> None:
        about = {key: resource.content[key] for key in ("apiVersion", "kind")}
        body = {
            "metadata": {"generateName": f"{resource.name}-"},
            "involvedObject": about | {key: resource.metadata[key] for key in ("name", "namespace", "uid")},
            "type": event.type,
            "reason": event.reason,
            "message": event.message[:MAX_EVENT_LENGTH],
            "source": {"component": "fedcore-operator"},
            "firstTimestamp": timestamp(),
            "lastTimestamp": timestamp(),
        }
        with _as_api_errors():
            await self._core.create_namespaced_event(self._namespace, body, _request_timeout=REQUEST_TIMEOUT)

    async def _call(self, method: Any, *arguments: Any, **options: Any) -> Resource:
        with _as_api_errors():
            return Resource(await method(*self._where, *arguments, _request_timeout=REQUEST_TIMEOUT, **options))


class Namespace:
    """The Secrets and PersistentVolumeClaims of one namespace."""

    def __init__(self, api: Any, name: str) -> None:
        self._core, self._name = client.CoreV1Api(api), name

    async def secret(self, name: str) -> dict[str, str] | None:
        try:
            found = await self._call(self._core.read_namespaced_secret, name=name)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
        return {key: base64.b64decode(value or "").decode() for key, value in (found.data or {}).items()}

    async def create_secret(self, name: str, data: dict[str, str], kind: str = "Opaque") -> None:
        """Creates a Secret, and fails if there is one of that name."""
        body = {"metadata": {"name": name}, "type": kind, "stringData": data}
        await self._call(self._core.create_namespaced_secret, body=body)

    async def put_secret(self, name: str, data: dict[str, str], kind: str = "Opaque") -> None:
        if await self.secret(name) is None:
            await self.create_secret(name, data, kind)
        else:
            await self._call(self._core.patch_namespaced_secret, name=name, body={"stringData": data}, **MERGE)

    async def resize_claim(self, name: str, size: str) -> None:
        body = {"spec": {"resources": {"requests": {"storage": size}}}}
        await self._call(self._core.patch_namespaced_persistent_volume_claim, name=name, body=body, **MERGE)

    async def _call(self, method: Any, **options: Any) -> Any:
        with _as_api_errors(_server_message):
            return await method(namespace=self._name, _request_timeout=REQUEST_TIMEOUT, **options)


@asynccontextmanager
async def experiments_in(namespace: str, kubeconfig: Path | None) -> AsyncIterator[Experiments]:
    async with api_client(kubeconfig) as api:
        yield Experiments(api, namespace)


@asynccontextmanager
async def api_client(kubeconfig: Path | None) -> AsyncIterator[Any]:
    """Opens a client. It never falls back on the user's own kubeconfig, which may name any cluster."""
    settings = client.Configuration()
    if kubeconfig:
        try:
            await config.load_kube_config(str(kubeconfig), client_configuration=settings, persist_config=False)
        except Exception:  # its loader fails in many ways, and its messages may quote a key
            advice = f'"kubectl --kubeconfig {kubeconfig} version" must work.'
            raise InputError(f"Cannot use {kubeconfig} as a kubeconfig: {advice}") from None
    else:
        try:
            config.load_incluster_config(settings)
        except config.ConfigException:
            raise InputError('This is no pod with a service account. Name a "kubeconfig" in the settings.') from None
    async with client.ApiClient(settings) as api:
        yield api


def _server_message(error: client.ApiException) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (TypeError, ValueError, KeyError):
        return ""


def _advice(error: client.ApiException) -> str:
    return ADVICE.get(error.status, "")


@contextmanager
def _as_api_errors(explain: Callable[[client.ApiException], str] = _advice) -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        message = f"The API server answers {error.status}, {error.reason}. {explain(error)}"
        raise ApiError(message.strip(), error.status) from None
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(f"The API server does not answer ({error!s:.200}).") from None
