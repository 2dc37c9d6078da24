"""Holds a manifest's custom resources to their definition, as `kubectl apply` would."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml


def forbid_unknown_fields(schema: dict[str, Any]) -> None:
    """JSON Schema lets a misspelt field pass, and Kubernetes does not."""
    for child in schema.get("properties", {}).values():
        schema["additionalProperties"] = False
        forbid_unknown_fields(child)
    if "items" in schema:
        forbid_unknown_fields(schema["items"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.custom_resources", description=__doc__)
    parser.add_argument("definition", type=Path, help="a CustomResourceDefinition")
    parser.add_argument("manifest", type=Path)
    options = parser.parse_args()
    definition = yaml.safe_load(options.definition.read_text())["spec"]
    kind = definition["names"]["kind"]
    schemas = {
        f"{definition['group']}/{version['name']}": version["schema"]["openAPIV3Schema"]
        for version in definition["versions"]
    }
    documents = yaml.safe_load_all(options.manifest.read_text())
    resources = [document for document in documents if document["kind"] == kind]
    if not resources:
        parser.error(f"{options.manifest} holds no {kind}.")
    errors = []
    for resource in resources:
        schema = schemas[resource["apiVersion"]]
        forbid_unknown_fields(schema)
        errors += jsonschema.Draft4Validator(schema).iter_errors(resource)
    for error in errors:
        print(f"{options.manifest}: {error.json_path}: {error.message}")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
