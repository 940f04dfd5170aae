"""The admission policy with which kubectl refuses an Experiment's unknown field at once.

The CRD keeps unknown fields, or a client that asks for no validation, such as Helm 3 or the Python client, would have a
misspelt privacy setting dropped in silence. The operator then calls the Experiment Invalid. But the API server checks
only the fields that it drops, so this policy does that for the clients that ask for strict validation.
"""

from collections.abc import Iterator
from typing import Any

from fedcore.kube.resource import GROUP, PLURAL, VERSION

API = "admissionregistration.k8s.io/v1"
NAME = f"known-fields.{PLURAL}.{GROUP}"
IS_STRICT = "has(request.options.fieldValidation) && request.options.fieldValidation == 'Strict'"


def known_fields_policy(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The policy and its binding. A change that leaves the spec alone passes, so an Invalid Experiment can be freed."""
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


def _variables(section: dict[str, Any], name: str, path: str) -> Iterator[dict[str, str]]:
    """CEL variables. `name` lists the places where this section stands, and NAME_unknown words their unknown fields."""
    unknown = f"""one.filter(key, !(key in {list(section["properties"])}))"""
    worded = f"""{unknown}.map(key, 'unknown field "{path}' + key + '". ').join()"""
    yield {"name": f"{name}_unknown", "expression": f"variables.{name}.map(one, {worded}).join()"}
    for field, schema in section["properties"].items():
        inner, suffix = (schema["items"], "[]") if "items" in schema else (schema, "")
        if "properties" in inner:
            found = f"variables.{name}.map(one, '{field}' in one && one['{field}'] != null, one['{field}'])"
            # CEL cannot flatten lists here, and no list of sections stands inside another.
            found = f"{found}[?0].orValue([])" if suffix else found
            yield {"name": f"{name}_{field}", "expression": found}
            yield from _variables(inner, f"{name}_{field}", f"{path}{field}{suffix}.")
