"""The public names of whichever fedcore is installed: commands, flags, fields, Python names and networks' tensors."""

import dataclasses
import hashlib
import inspect
from importlib.metadata import distribution

import typer

from fedcore import api, plugin
from fedcore.cli.main import app
from fedcore.site.config import SiteFile
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.experiment import Experiment

NETWORKS = ["small_cnn", "custom_cnn", "resnet18", "resnet50", "densenet121", "efficientnet_b3", "efficientnet_b3_rca"]
NETWORKS += ["mobilenetv3_large", "shufflenet_v2", "hvr18", "inception_v3"]


def commands(command=None, path="fedcore"):
    command = command or typer.main.get_command(app)
    yield path
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    yield from (f"{path} <argument {number}>" for number in range(1, len(arguments) + 1))
    for option in (one for one in command.params if one not in arguments):
        yield from (f"{path} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def fields(model):
    """Each field's path, and each value that an enumerated field may have."""
    schema = model.model_json_schema(by_alias=True)

    def walk(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        yield from (f"{path}: {value}" for value in node.get("enum", [node["const"]] if "const" in node else []))
        for name, child in node.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from walk(child, f"{path}.{name}")
        for child in (*node.get("anyOf", []), node.get("items"), node.get("additionalProperties")):
            if isinstance(child, dict):
                yield from walk(child, path)

    return (path[1:] for path in walk(schema, ""))


def python_names():
    yield from (f"{module.__name__}.{name}" for module in (api, plugin) for name in module.__all__)
    for function in (api.run, api.trace, api.Run.predict, api.Run.explain, api.Run.trace, plugin.answers):
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
            yield f"{function.__name__}({parameter.name}, {place})"
    for kind in (api.Prediction, api.Explanation, api.Heatmap, api.Trace, api.SiteScore):
        members = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else kind._fields
        yield from (f"{kind.__name__}.{member}" for member in members)
    yield from (f"Table.{name}" for name in plugin.Table.model_fields)
    yield from (f"Federation.{name}" for name in ("sum", "collect") if hasattr(plugin.Federation, name))


def networks():
    """A digest of each built-in network's tensor names and shapes, which its stored models must go on fitting."""
    from fedcore.models.factory import starting_classifier

    for name in NETWORKS:
        spec = {"dataset": "any", "model": {"name": name, "pretrained": False}, "train": {}}
        experiment = Experiment.model_validate({"metadata": {"name": "any"}, "spec": spec})
        weights = starting_classifier(experiment.spec, ["a", "b"], None).weights
        shapes = sorted((tensor, array.shape) for tensor, array in weights.items())
        yield f"{name} {hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]}"


KINDS = {
    "commands": commands,
    "programs": lambda: distribution("fedcore-xai").entry_points.names,
    "Experiment": lambda: fields(Experiment),
    "site.yaml": lambda: fields(SiteFile),
    "dataset file": lambda: fields(DatasetSpec),
    "Python": python_names,
    "networks": networks,
}
