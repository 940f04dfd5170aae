"""Writes k8s/crd.yaml from the Experiment's schema: `make docs`.

It sets no defaults. Some depend on other fields, and the API server would fix them in what it stores.
"""

import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from fedcore.kube.resource import GROUP, PLURAL, VERSION
from fedcore.kube.status import Status
from fedcore.spec.experiment import Metadata, Spec

Schema = dict[str, Any]

HEADING = "# `make docs` writes this file from the schema.\n"
AS_THEY_ARE = ("description", "type", "enum", "pattern", "required", "minLength", "minItems", "maxItems", "multipleOf")
LARGEST_BOUND = 2**53  # Kubernetes holds bounds as doubles
ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
INT_OR_STRING = "x-kubernetes-int-or-string"
COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Round", "type": "integer", "jsonPath": ".status.round"},
    {"name": "Sites", "type": "integer", "jsonPath": ".status.sites"},
    {"name": "Macro-F1", "type": "number", "jsonPath": ".status.macroF1"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Stage", "type": "string", "jsonPath": ".status.stage", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]


def crd_yaml() -> str:
    name = {"type": "string", "pattern": _schema_of(Metadata)["properties"]["name"]["pattern"]}
    schema = {
        "description": "One federated run: what to train across the sites, and what to ask of the model.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "metadata": {"type": "object", "properties": {"name": name}},
            "spec": _spec(),
            "status": _schema_of(Status),
        },
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": COLUMNS,
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": "Experiment", "plural": PLURAL, "singular": "experiment", "shortNames": ["exp"]}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }
    return HEADING + yaml.safe_dump(definition, sort_keys=False, allow_unicode=True, width=120)


def _spec() -> Schema:
    spec = _schema_of(Spec)
    fields = spec["properties"]
    spec["x-kubernetes-validations"] = [
        {
            "rule": f"has(self.{name}) ? has(oldSelf.{name}) && self.{name} == oldSelf.{name} : !has(oldSelf.{name})",
            "fieldPath": f".{name}",
            "message": "cannot change. Give the Experiment another name, or delete it first.",
        }
        for name in fields
    ]
    uploaded = _refused('names a file, which only "fedcore submit" can upload.')
    fields["model"]["properties"]["weights"] |= uploaded
    fields["concepts"]["properties"]["dictionary"] |= uploaded
    # A rule cannot see a field without a type, and an analysis with no settings must not be dropped.
    fields["analyses"]["additionalProperties"] |= {"type": "object", "nullable": True}
    fields["suspend"] = {"description": "Pauses the run. It is the only field that may change.", "type": "boolean"}
    return spec


def _refused(message: str) -> Schema:
    return {"x-kubernetes-validations": [{"rule": "false", "message": message}]}


def _schema_of(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema()
    return _structural(schema, schema.get("$defs", {}))


def _structural(given: Schema, definitions: dict[str, Schema]) -> Schema:
    """The part of JSON Schema that Kubernetes takes: no references, no unions, and bounds as in draft 4."""
    choices = given.get("anyOf", ())
    given = next((choice for choice in choices if choice.get("type") != "null"), {}) | given
    if "$ref" in given:
        given = definitions[given["$ref"].rpartition("/")[2]] | given
    if INT_OR_STRING in given:
        return {key: given[key] for key in ("description", "pattern", INT_OR_STRING)} | _bounds(given)
    if "type" not in given:
        return {"description": given["description"], **ANYTHING}
    schema = {key: given[key] for key in AS_THEY_ARE if key in given} | _bounds(given)
    if "const" in given:
        schema["enum"] = [given["const"]]
    if "items" in given:
        is_a_name = given["items"] == {"type": "string"}  # kubectl takes the classes in [0, 1] for numbers
        schema["items"] = {INT_OR_STRING: True} if is_a_name else _structural(given["items"], definitions)
    if given.get("additionalProperties"):
        schema["additionalProperties"] = _structural(given["additionalProperties"], definitions)
    if "properties" in given:
        schema["properties"] = {name: _structural(part, definitions) for name, part in given["properties"].items()}
        if choices:
            schema["nullable"] = True  # or "train:" would be dropped, and the run go ahead without training
    return schema


def _bounds(given: Schema) -> Schema:
    bounds: Schema = {}
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if (bound := given.get(inclusive, given.get(exclusive))) is not None and bound < LARGEST_BOUND:
            bounds |= {inclusive: bound} | ({exclusive: True} if exclusive in given else {})
    return bounds


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(crd_yaml())
