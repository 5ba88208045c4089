"""Checks of each node type's image, and of what its setup commands install."""

import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata

from cl_runtime.commands.check.deployment.cluster_file import ClusterFile, NodeType
from cl_runtime.commands.check.deployment.findings import check_each_node_type
from cl_runtime.commands.check.services import CheckMessage
from cl_runtime.config.model import ModelConfig

CUDA_MAJOR_VERSION, MIN_DRIVER_VERSION = 13, 580
"""What PyTorch's wheels on PyPI are built for, and the NVIDIA driver that it needs."""
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_IMAGE_TAG = re.compile(
    r":(?P<ray>[^:/@-]+)(-py(?P<python>3\d+))?(-(?P<device>cpu|gpu|cu\d+))?(-aarch64)?(@.*)?$"
)
_RAY_REPOSITORY = re.compile(r"(docker\.io/)?rayproject/ray(-ml|-llm)?(:|$)")
_PROJECT_INSTALL = re.compile(
    r"""install\.sh\ *(?P<script_extras>[\w,]*)
    | \binstall\b[^&;\n]*?\s['"]?(?P<target>\.|[^\s'"]*cl[-_]runtime[^\s'"\[]*)
      (\[(?P<extras>[\w,\ ]+)\])?(?P<url>\ ?@)?(?![\w/.])""",
    re.VERBOSE,
)


def check_images(cluster: ClusterFile) -> Iterator[CheckMessage]:
    """The versions of Python and Ray must equal those of this environment, which is the job's."""
    images = [node_type for node_type in cluster.node_types if node_type.image]
    return check_each_node_type(images, lambda node_type: _check_image(node_type, cluster))


def _check_image(node_type: NodeType, cluster: ClusterFile) -> Iterator[CheckMessage]:
    image, ray_version = str(node_type.image), metadata.version("ray")
    base_image = (
        f"rayproject/ray:{ray_version}-py{_PYTHON_VERSION.replace('.', '')}-cu{CUDA_MAJOR_VERSION}0"
    )
    is_ray_image = bool(_RAY_REPOSITORY.match(image))
    fix = f"use {base_image}" if is_ray_image else f"build it from {base_image}"
    if image.partition("/")[0].endswith("example.com"):
        yield "error", f"{image} is a placeholder: build the Dockerfile, push it and name it here"
        return
    parts = tag.groupdict() if (tag := _IMAGE_TAG.search(image)) else {}
    if not parts.get("python"):
        if is_ray_image:
            yield "error", f"{image} does not pin Python {_PYTHON_VERSION}: {fix}"
        else:
            yield "warning", f"the tag of {image} gives no Ray and Python versions to check: {fix}"
        return
    python_version, device = f"3.{parts['python'][1:]}", parts["device"] or "cpu"
    if (parts["ray"], python_version) != (ray_version, _PYTHON_VERSION):
        actual = f"Ray {parts['ray']} and Python {python_version}"
        expected = f"Ray {ray_version} and Python {_PYTHON_VERSION}"
        yield "error", f"{image} has {actual}, and the job needs {expected}: {fix}"
    else:
        yield "ok", f"{image} has Ray {ray_version} and Python {_PYTHON_VERSION}"
    if not node_type.gpu_count or device.startswith(f"cu{CUDA_MAJOR_VERSION}"):
        return
    if device != "cpu":
        yield "warning", f"{image} is not for CUDA {CUDA_MAJOR_VERSION}, as PyTorch is: {fix}"
    elif cluster.provider != "kuberay" and "--gpus" not in str(cluster.document["docker"]):
        yield "error", f"Docker gives no GPU to {image}, which is not a CUDA image: {fix}"


def check_installation(config: ModelConfig, cluster: ClusterFile) -> Iterator[CheckMessage]:
    extras = list_required_extras(config)
    return check_each_node_type(
        cluster.node_types, lambda node_type: _check_install_commands(node_type, extras, cluster)
    )


def list_required_extras(config: ModelConfig) -> dict[str, str]:
    """Each extra that the model needs, with the setting that needs it."""
    uses_msk = os.environ.get("CL_KAFKA_SASL_MECHANISM", "").upper() == "AWS_MSK_IAM"
    uses_sagemaker = str(config.mlflow).startswith("arn:")
    settings = (
        ("avro", "data.schema_registry", config.data.schema_registry),
        ("images", "features.images", config.features.images),
        ("msk", "CL_KAFKA_SASL_MECHANISM", uses_msk),
        ("sagemaker", "mlflow", uses_sagemaker),
        ("text", "model.encoder", config.model.encoder),
    )
    return {extra: setting for extra, setting, value in settings if value}


def _check_install_commands(
    node_type: NodeType, extras: dict[str, str], cluster: ClusterFile
) -> Iterator[CheckMessage]:
    commands, ray_version = node_type.install_commands, metadata.version("ray")
    for version in sorted(set(re.findall(r"\bpython(3\.\d+)", commands)) - {_PYTHON_VERSION}):
        yield "error", f"the setup uses Python {version}: use the job's, {_PYTHON_VERSION}"
    for version in re.findall(r"\bray(?:\[[\w,]+\])?==([\d.]+)", commands):
        if version != ray_version:
            yield "error", f"the setup installs Ray {version}: install the job's, {ray_version}"
    if not (install := _PROJECT_INSTALL.search(commands)):
        yield from _check_preinstalled(node_type.image, extras, cluster)
        return
    if re.fullmatch(r"cl[-_]runtime([=<>~].*)?", install["target"] or "") and not install["url"]:
        yield "error", "cl-runtime on PyPI is another project: install this one by path or git URL"
        return
    installed = re.findall(r"\w+", install["extras"] or install["script_extras"] or "")
    for extra in (extra for extra in extras if extra not in installed):
        target = f"'PATH[{','.join(sorted({*installed, *extras}))}]'"
        yield "error", f"{extras[extra]} needs the {extra} extra: install {target} in the setup"
    if install["target"] and not re.search(r"\s(-c|--constraints?)[ =]", commands):
        yield "warning", "each new node installs the latest versions: add `-c constraints.txt`"
    else:
        yield "ok", f"installs pinned versions, with the extras [{','.join(installed)}]"


def _check_preinstalled(
    image: str | None, extras: dict[str, str], cluster: ClusterFile
) -> Iterator[CheckMessage]:
    is_kubernetes = cluster.provider == "kuberay"
    if image and _RAY_REPOSITORY.match(image):
        fix = (
            "build the project's Dockerfile, and use that image"
            if is_kubernetes
            else "copy file_mounts and setup_commands from the project's cluster.yaml"
        )
        yield "error", f"nothing installs cl-runtime into {image}: {fix}"
    elif not image:
        yield (
            "warning",
            "the setup does not install cl-runtime: add that, unless the machine has it",
        )
    elif extras:
        yield "warning", f"{image} must have the extras [{','.join(extras)}]: build it with them"
