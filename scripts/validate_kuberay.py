"""Validate manifests against KubeRay's CRD schemas, with no Kubernetes cluster.

Usage: python scripts/validate_kuberay.py deploy/kubernetes/*.yaml

The CRDs are part of the operator's Go module, which `go` downloads and verifies.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml

OPERATOR_MODULE = "github.com/ray-project/kuberay/ray-operator@v1.8.0"


def load_schema(kind: str, version: str) -> dict[str, Any]:
    module = json.loads(
        subprocess.check_output(["go", "mod", "download", "-json", OPERATOR_MODULE])
    )
    path = Path(module["Dir"], "config/crd/bases", f"ray.io_{kind.lower()}s.yaml")
    versions = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    schema = next(item for item in versions if item["name"] == version)["schema"]["openAPIV3Schema"]
    forbid_unknown_fields(schema)
    return schema


def forbid_unknown_fields(schema: dict[str, Any]) -> None:
    """Reject the fields that the API server would prune, as kubectl's strict validation does."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for child in (*schema.get("properties", {}).values(), schema.get("items")):
        if child:
            forbid_unknown_fields(child)


def validate_manifests(paths: list[str]) -> int:
    """Print the result for each ray.io resource, and return the number of errors."""
    error_count = 0
    for path in paths:
        for resource in yaml.safe_load_all(Path(path).read_text()):
            group, _, version = resource["apiVersion"].partition("/")
            if group == "ray.io":
                validator = jsonschema.Draft4Validator(load_schema(resource["kind"], version))
                errors = [f"{e.json_path}: {e.message}" for e in validator.iter_errors(resource)]
                print(f"{path}: {resource['kind']}:", "\n  ".join(errors) or "valid")
                error_count += len(errors)
    return error_count


if __name__ == "__main__":
    sys.exit(__doc__ if len(sys.argv) < 2 else bool(validate_manifests(sys.argv[1:])))
