"""Generates the Experiment's CRD and admission policy from the schema. `make docs` writes them with this module.

The CRD sets no defaults. Some depend on other fields, and the API server would fix them in what it stores.

The CRD keeps unknown fields, or a client that asks for no validation, such as Helm 3 or the Python client, would have a
misspelt privacy setting dropped silently. The operator then marks the Experiment as Invalid. But the API server checks
only the fields that it drops, so the admission policy refuses unknown fields for the clients that ask for strict
validation, as kubectl does.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from fedcore.kube.resource import GROUP, PLURAL, VERSION
from fedcore.kube.status import Status
from fedcore.spec.experiment import Metadata, Spec

API = "admissionregistration.k8s.io/v1"
NAME = f"known-fields.{PLURAL}.{GROUP}"
IS_STRICT = "has(request.options.fieldValidation) && request.options.fieldValidation == 'Strict'"
Schema = dict[str, Any]
HEADING = "# `make docs` writes this file from the schema.\n"
COPIED_KEYS = ("description", "type", "enum", "pattern", "required", "minLength", "minItems", "maxItems", "multipleOf")
MAX_BOUND = 2**53  # Kubernetes holds bounds as doubles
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
    """Returns the text of k8s/crd.yaml and of the hub chart's copies of its parts, by their paths in the checkout."""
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


def _known_fields_policy(schema: Schema) -> list[Schema]:
    """Returns the policy and its binding. An update that keeps the spec passes, so an Invalid one can be deleted."""
    experiments = {"apiGroups": [GROUP], "apiVersions": [VERSION], "resources": [PLURAL]}
    fields = {"apiVersion": {}, "kind": {}, "metadata": {}, "spec": schema["properties"]["spec"], "status": {}}
    variables = [
        {"name": "experiment", "expression": "[dyn(object)]"},
        *_variables({"properties": fields}, "experiment", ""),
    ]
    faults = " + ".join(f"variables.{one['name']}" for one in variables if one["name"].endswith("_unknown"))
    policy = {
        "matchConstraints": {"resourceRules": [experiments | {"operations": ["CREATE", "UPDATE"]}]},
        "matchConditions": [
            {"name": "is-strict", "expression": IS_STRICT},
            {"name": "has-a-new-spec", "expression": "oldObject == null || dyn(object).spec != dyn(oldObject).spec"},
        ],
        "variables": [*variables, {"name": "faults", "expression": faults}],
        "validations": [{"expression": "variables.faults == ''", "messageExpression": "variables.faults"}],
    }
    binding = {"policyName": NAME, "validationActions": ["Deny"]}
    return [
        {"apiVersion": API, "kind": kind, "metadata": {"name": NAME}, "spec": spec}
        for kind, spec in (("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding))
    ]


def _variables(section: Schema, name: str, path: str) -> Iterator[dict[str, str]]:
    """Yields CEL variables. NAME lists a section's occurrences, and NAME_unknown names their unknown fields."""
    unknown = f"""one.filter(key, !(key in {list(section["properties"])}))"""
    worded = f"""{unknown}.map(key, 'unknown field "{path}' + key + '". ').join()"""
    yield {"name": f"{name}_unknown", "expression": f"variables.{name}.map(one, {worded}).join()"}
    for field, schema in section["properties"].items():
        inner, suffix = (schema["items"], "[]") if "items" in schema else (schema, "")
        if "properties" in inner:
            found = f"variables.{name}.map(one, '{field}' in one && one['{field}'] != null, one['{field}'])"
            # CEL cannot flatten lists here, and no list of sections is nested in another.
            found = f"{found}[?0].orValue([])" if suffix else found
            yield {"name": f"{name}_{field}", "expression": found}
            yield from _variables(inner, f"{name}_{field}", f"{path}{field}{suffix}.")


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
    return [definition, *_known_fields_policy(schema)]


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
    """Marks every section to preserve unknown fields, as the mark is not inherited."""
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
    """Converts JSON Schema to Kubernetes' structural schema: no references, no unions, and bounds as in draft 4."""
    choices = given.get("anyOf", ())
    given = next((choice for choice in choices if choice.get("type") != "null"), {}) | given
    if "$ref" in given:
        given = definitions[given["$ref"].rpartition("/")[2]] | given
    if INT_OR_STRING in given:
        return {key: given[key] for key in ("description", "pattern", INT_OR_STRING)} | _bounds(given)
    if "type" not in given:
        return {"description": given["description"], **ANYTHING}
    schema = {key: given[key] for key in COPIED_KEYS if key in given} | _bounds(given)
    if "const" in given:
        schema["enum"] = [given["const"]]
    if "items" in given:
        is_a_name = given["items"] == {"type": "string"}  # kubectl reads `classes: [0, 1]` as numbers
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
        if (bound := given.get(inclusive, given.get(exclusive))) is not None and bound < MAX_BOUND:
            bounds |= {inclusive: bound} | ({exclusive: True} if exclusive in given else {})
    return bounds


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(path).write_text(text)
