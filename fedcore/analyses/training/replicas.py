"""Data parallelism over a site's GPUs: each replica of the network takes a share of every batch.

The worker is the first replica, and starts a process for each other GPU. It alone reads and augments the data, and has
the loss and the optimiser. BatchNorm's statistics are of the whole batch. So a step is that of a single GPU, except for
rounding and for what dropout drops.

The process group is not torch's default one, which a user's own code would take for a sign that it is distributed.
Pickles pass only between the worker and its own children. This module imports torch, so import it lazily.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode

from fedcore.core.errors import FedcoreError
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.models.devices import best_device
from fedcore.models.gpus import find_gpus, showing
from fedcore.models.networks import Network, network_of

MIN_SHARE = 8  # images or texts of a batch. With fewer, a GPU would mostly wait for the others.
TIMEOUT = timedelta(minutes=5)
LOST = "The process on one of its other GPUs ended. That often means too little memory: lower train.batchSize."


class Recipe(NamedTuple):
    """What a replica needs for a round."""

    model: Classifier
    trained: list[str]
    with_batch_norm: bool
    seed: int


class Step(NamedTuple):
    shape: torch.Size  # of the batch's inputs
    dtype: torch.dtype
    precision: torch.dtype


def replicas_for(card: ModelConfig, batch_size: int) -> int:
    """A user's own network stays in the worker, which alone is allowed to run its code."""
    shares = batch_size if card.reads_volumes else batch_size // MIN_SHARE
    return 1 if card.is_plugin else max(1, min(shares, len(find_gpus().usable)))


class Group:
    """The replicas' process group. It listens on loopback only."""

    def __init__(self, meeting: str, rank: int, size: int) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        self.rank, self.size, store = rank, size, distributed.FileStore(meeting, size)
        is_cuda = best_device().type == "cuda"
        backend: Any = distributed.ProcessGroupNCCL if is_cuda else distributed.ProcessGroupGloo
        self._backend = backend(store, rank, size, TIMEOUT)

    def from_first(self, tensor: Tensor) -> Tensor:
        self._backend.broadcast(tensor := tensor.contiguous(), 0).wait()
        return tensor

    def summed(self, tensor: Tensor) -> Tensor:
        self._backend.allreduce([tensor := tensor.clone(memory_format=torch.contiguous_format)]).wait()
        return tensor


class Replica:
    """One replica's part in a step. All of them run the same code, and meet in the group's operations."""

    def __init__(self, group: Group, network: Network) -> None:
        self._group, self._network = group, network
        self._parameters: list[Tensor] = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def gradients(
        self, inputs: Tensor, precision: torch.dtype, loss: Callable[[Tensor], Tensor] | None
    ) -> list[Tensor]:
        """The gradients of the whole batch. Only the first replica has its `inputs`, and the `loss` of its logits."""
        group, parameters = self._group, self._parameters
        with torch.no_grad():
            torch._foreach_copy_(parameters, self._shaped(group.from_first(_flat(parameters))))
        share = slice(group.rank, None, group.size)
        autocast = torch.autocast(inputs.device.type, precision, enabled=precision != torch.float32)
        with autocast, SynchronisedBatchNorm(group):
            own = self._network(group.from_first(inputs)[share]).float()
        logits = own.new_zeros(len(inputs), *own.shape[1:])
        logits[share] = own.detach()
        logits = group.summed(logits).requires_grad_()
        by_logit = group.from_first(torch.autograd.grad(loss(logits), logits)[0] if loss else torch.empty_like(logits))
        gradients = torch.autograd.grad(own, parameters, by_logit[share], materialize_grads=True)
        return self._shaped(group.summed(_flat(gradients)))

    def _shaped(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self._parameters])
        return [part.view(parameter.shape) for part, parameter in zip(parts, self._parameters, strict=True)]


class SynchronisedBatchNorm(TorchFunctionMode):
    """Normalises by the statistics of all replicas' shares. torch's SyncBatchNorm needs the default process group."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return (self._normalised if func is batch_norm and kwargs["training"] else func)(*args, **kwargs)

    def _normalised(
        self, maps: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **settings: Any
    ) -> Tensor:
        variance, mean = (own.double() for own in torch.var_mean(maps.float(), [0, *range(2, maps.ndim)], correction=0))
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (maps.numel() // len(mean))
        count, total, squares = _Summed.apply(moments, self._group)
        mean = total / count
        variance = squares / count - mean**2
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach().float(), settings["momentum"])
            running_var.lerp_((variance * count / (count - 1)).detach().float(), settings["momentum"])
        weight, bias, by_channel = settings["weight"], settings["bias"], (-1, *[1] * (maps.ndim - 2))
        scale = (variance + settings["eps"]).rsqrt().float() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean.float() * scale
        return torch.addcmul(shift.view(by_channel), maps, scale.view(by_channel)).to(maps.dtype)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Group) -> Tensor:
        context.group = group
        return group.summed(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.summed(gradient), None


class Replicas:
    """The worker's side. The other replicas' processes wait on their input, so they end when the worker does."""

    def __init__(self, size: int) -> None:
        self.size, self._meeting = size, tempfile.TemporaryDirectory()
        meeting = f"{self._meeting.name}/store"
        self._children = [self._started(meeting, rank) for rank in range(1, size)]
        self._group = Group(meeting, 0, size)

    def begin(self, network: Network, with_batch_norm: bool) -> None:
        trained = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
        model = Classifier(card=network.card, weights=network.weights())
        self._send(Recipe(model, trained, with_batch_norm, torch.initial_seed()))
        self._first = Replica(self._group, network)

    def gradients(self, inputs: Tensor, precision: torch.dtype, loss: Callable[[Tensor], Tensor]) -> list[Tensor]:
        self._send(Step(inputs.shape, inputs.dtype, precision))
        return self._first.gradients(inputs, precision, loss)

    def has_lost_one(self) -> bool:
        time.sleep(1)  # a process's connections break a moment before it has ended
        return any(child.poll() is not None for child in self._children)

    def stop(self) -> None:
        for child in self._children:
            with suppress(BrokenPipeError), child:
                child.kill()
        self._meeting.cleanup()

    def _started(self, meeting: str, rank: int) -> subprocess.Popen[bytes]:
        gpus = list(find_gpus().usable)
        own_first = showing(gpus[rank:] + gpus[:rank]) if gpus else {}
        program = f"from {__name__} import serve; serve({meeting!r}, {rank}, {self.size})"
        environment = os.environ | own_first | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.Popen([sys.executable, "-P", "-c", program], env=environment, stdin=subprocess.PIPE)

    def _send(self, message: Recipe | Step) -> None:
        for child in self._children:
            assert child.stdin
            pickle.dump(message, child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()


_IDLE: list[Replicas] = []  # kept between rounds, as each process takes seconds to start


@contextmanager
def replicated(network: Network, with_batch_norm: bool, size: int) -> Iterator[Replicas]:
    """Replicas of a network that is set to train. After any error they are stopped, as they may be out of step."""
    if _IDLE and _IDLE[0].size != size:
        _IDLE.pop().stop()
    replicas = _IDLE.pop() if _IDLE else Replicas(size)
    try:
        replicas.begin(network, with_batch_norm)
        yield replicas
    except BaseException as error:
        has_lost_one = isinstance(error, RuntimeError | OSError) and replicas.has_lost_one()
        replicas.stop()
        if has_lost_one:
            raise FedcoreError(LOST) from error
        raise
    _IDLE.append(replicas)


def serve(meeting: str, rank: int, size: int) -> None:
    """The program of each replica but the first."""
    group = Group(meeting, rank, size)
    with suppress(EOFError):  # the worker has gone
        while True:
            if isinstance(message := pickle.load(sys.stdin.buffer), Recipe):
                (network := network_of(message.model)).set_to_train(message.trained, message.with_batch_norm)
                torch.manual_seed(message.seed ^ rank)
                replica = Replica(group, network)
            else:
                inputs = torch.empty(message.shape, dtype=message.dtype, device=network.device)
                replica.gradients(inputs, message.precision, loss=None)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
