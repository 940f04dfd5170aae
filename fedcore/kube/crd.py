"""Writes k8s/crd.yaml, and the hub chart's copies of its parts, from the Experiment's schema: `make docs`.

It sets no defaults. Some depend on other fields, and the API server would fix them in what it stores.
It keeps unknown fields, so that the operator sees a misspelt one: `admission.py`.
"""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from fedcore.kube.admission import known_fields_policy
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


def generated_files() -> dict[str, str]:
    """Their text, by their paths in the checkout."""
    definition, policy, binding = _documents()
    files = {
        "k8s/crd.yaml": [definition, policy, binding],
        "helm/fedcore-hub/crds/crd.yaml": [definition],
        "helm/fedcore-hub/files/known-fields.yaml": [policy["spec"]],
    }
    return {
        path: HEADING + yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True, width=120)
        for path, documents in files.items()
    }


def _documents() -> list[Schema]:
    name = {"type": "string", "pattern": _schema_of(Metadata)["properties"]["name"]["pattern"]}
    schema = {
        "description": "One federated run: what to train across the sites, and what to ask of the model.",
        "type": "object",
        "required": ["spec"],
        **ANYTHING,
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
    return [definition, *known_fields_policy(schema)]


def _spec() -> Schema:
    spec = _keeping_unknown_fields(_schema_of(Spec))
    fields = spec["properties"]
    spec["x-kubernetes-validations"] = [
        {
            "rule": f"has(self.{name}) ? has(oldSelf.{name}) && self.{name} == oldSelf.{name} : !has(oldSelf.{name})",
            "fieldPath": f".{name}",
            "message": "cannot change. Give the Experiment another name, or delete it first.",
        }
        for name in fields
    ]
    # A rule cannot name an unknown field, but it can count them.
    counts = [f"dyn({one}).size() - (has({one}.suspend) ? 1 : 0)" for one in ("self", "oldSelf")]
    only_suspend = 'only "suspend" can be added or removed. Is a field misspelt?'
    spec["x-kubernetes-validations"].append({"rule": " == ".join(counts), "message": only_suspend})
    uploaded = _refused('names a file, which only "fedcore submit" can upload.')
    fields["model"]["properties"]["weights"] |= uploaded
    fields["concepts"]["properties"]["dictionary"] |= uploaded
    # A rule cannot see a field without a type, and an analysis with no settings must not be dropped.
    fields["analyses"]["additionalProperties"] |= {"type": "object", "nullable": True}
    fields["suspend"] = {"description": "Pauses the run. It is the only field that may change.", "type": "boolean"}
    return spec


def _keeping_unknown_fields(schema: Schema) -> Schema:
    """The mark is not inherited, so every section gets it."""
    holders = schema.keys() & {"items", "additionalProperties"}
    kept: Schema = {key: _keeping_unknown_fields(schema[key]) for key in holders}
    if "properties" in schema:
        fields = {name: _keeping_unknown_fields(part) for name, part in schema["properties"].items()}
        kept |= {"properties": fields, **ANYTHING}
    return schema | kept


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
    for path, text in generated_files().items():
        Path(path).write_text(text)
