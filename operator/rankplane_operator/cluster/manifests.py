"""The Kubernetes objects that a RankService becomes. Pure: `children` writes them."""

import json
from collections.abc import Collection, Iterable, Mapping

from rankplane.contract.assignment import Assignment
from rankplane.contract.base import CONTRACT_VERSION, digest
from rankplane.contract.pod import GRPC_PORT
from rankplane.resources.meta import API_VERSION, GROUP
from rankplane.resources.service import RankService
from rankplane.resources.shape import Autoscaling
from rankplane_operator.cluster import kinds
from rankplane_operator.cluster.kinds import Document, annotation
from rankplane_operator.cluster.pod_template import (
    CONTRACT_ANNOTATION,
    SECRETS_ANNOTATION,
    SHAPE_ANNOTATION,
    USER_ANNOTATION,
    pod_template,
)
from rankplane_operator.cluster.pods import image_of, refuses_its_template
from rankplane_operator.cluster.pools import Pool, headless_name
from rankplane_operator.cluster.settings import OperatorSettings
from rankplane_operator.cluster.stored import BOOT_KEY, boot_name

# The template as we applied it, without the API server's defaults and other writers' fields.
TEMPLATE_ANNOTATION = f"{GROUP}/template"
MESSAGE_ANNOTATION = f"{GROUP}/message-digest"


def service_labels(service: RankService) -> dict[str, str]:
    return kinds.MANAGED | {kinds.SERVICE_LABEL: service.name}


def child_metadata(service: RankService, name: str, labels: dict[str, str] | None = None) -> Document:
    """The service's own labels are not copied: Argo CD would take the child for one of its objects, and prune it."""
    owner = {"apiVersion": API_VERSION, "kind": service.kind, "name": service.name, "uid": service.metadata.uid}
    return {
        "name": name,
        "namespace": service.metadata.namespace,
        "labels": labels or service_labels(service),
        "ownerReferences": [owner | {"controller": True}],
    }


def has_shape(pod: Document, shape: str, secrets: Collection[str]) -> bool:
    """For a pod or a template. A Secret that is mounted and no longer needed is not worth a restart."""
    mounted = annotation(pod, SECRETS_ANNOTATION).split(",")
    return annotation(pod, SHAPE_ANNOTATION) == shape and all(name in mounted for name in secrets)


def has_our_contract(pod: Document) -> bool:
    """For a pod or a template: an operator of this contract version wrote it."""
    return annotation(pod, CONTRACT_ANNOTATION) == str(CONTRACT_VERSION)


def wanted_template(
    pool: Pool, secrets: Collection[str], live: Document | None, pods: Iterable[Document], operator: OperatorSettings
) -> Document:
    """`live` is the pool's Deployment, if it has one yet, and `pods` are the service's.

    A template stays as it was written until the user changes the shape, so a new operator restarts no pod unless it
    has another contract version. Even then an image that the spec names keeps the template that it can read.
    """
    if live and (written := annotation(live, TEMPLATE_ANNOTATION)):
        template: Document = json.loads(written)
        has_fixed_user = not annotation(template, USER_ANNOTATION)
        fits = has_shape(template, pool.shape, secrets) and has_fixed_user == operator.fixed_user
        if fits and (
            has_our_contract(template) or _is_held_back(template, pod_template(pool, secrets, operator), pods, operator)
        ):
            return template
    return pod_template(pool, secrets, operator)


def keeps_image(pod: Document, wanted: Document, operator: OperatorSettings) -> bool:
    """For a pod or a template: the wanted template has the same image, and by the spec's choice."""
    return image_of(pod) == image_of(wanted) and image_of(pod) not in (operator.image, operator.cuda_image)


def _is_held_back(template: Document, ours: Document, pods: Iterable[Document], operator: OperatorSettings) -> bool:
    """An image that was raised before the operator shows that by refusing the template."""
    is_refused = any(refuses_its_template(pod) and image_of(pod) == image_of(template) for pod in pods)
    return keeps_image(template, ours, operator) and not is_refused


def boot_manifest(service: RankService, boot: Assignment, others: Mapping[str, str]) -> Document:
    """`others` are the boot files that pods of other contract versions still need."""
    data = {**others, BOOT_KEY: json.dumps(boot.wire())}
    return kinds.CONFIG_MAP.document(child_metadata(service, boot_name(service.name)), data=data)


def pool_manifests(pool: Pool, template: Document, live: Document | None) -> list[Document]:
    """`live` is the pool's Deployment, if it has one yet."""
    return [
        _deployment(pool, template, live),
        _service(pool, pool.name, {}),
        _service(pool, headless_name(pool.name), {"clusterIP": "None"}),
        _disruption_budget(pool),
        *([_autoscaler(pool, pool.autoscaling)] if pool.autoscaling else []),
    ]


def _deployment(pool: Pool, template: Document, live: Document | None) -> Document:
    metadata = _metadata(pool) | {"annotations": {TEMPLATE_ANNOTATION: json.dumps(template, sort_keys=True)}}
    replicas = pool.autoscaling.min_replicas if pool.autoscaling else pool.replicas
    if pool.autoscaling and live:
        # The count is the autoscaler's. Leaving it out would reset it to 1 the first time, so it is repeated,
        # on condition that it is still the latest.
        replicas = live["spec"]["replicas"] or replicas
        metadata["resourceVersion"] = live["metadata"]["resourceVersion"]
    # Rankers are replaced without losing capacity. Towers are replaced without a spare GPU.
    pace = {"maxSurge": 0, "maxUnavailable": 1} if pool.gpus else {"maxSurge": "25%", "maxUnavailable": 0}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": pool.selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        "revisionHistoryLimit": 2,
        "template": template,
    }
    return kinds.DEPLOYMENT.document(metadata, spec=spec)


def _service(pool: Pool, name: str, address: Document) -> Document:
    # A mesh that is told of gRPC would try to read what TLS hides.
    protocol = "tcp" if pool.service.spec.tls else "grpc"
    port = {"name": "grpc", "port": GRPC_PORT, "targetPort": "grpc", "protocol": "TCP", "appProtocol": protocol}
    ports = [port]
    if pool.http_port:
        protocol = "tcp" if pool.service.spec.tls else "http"
        ports.append(port | {"name": "http", "port": pool.http_port, "targetPort": "http", "appProtocol": protocol})
    spec = {"selector": pool.selector, "ports": ports, **address}
    return kinds.SERVICE.document(child_metadata(pool.service, name, pool.labels), spec=spec)


def _disruption_budget(pool: Pool) -> Document:
    selector = {"matchLabels": pool.selector}
    limit = budget.wire() if (budget := pool.service.spec.disruption_budget) else {"maxUnavailable": 1}
    spec = {"selector": selector, **limit, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    metadata = _metadata(pool)
    if pool.name == pool.service.name:
        # Argo CD ignores a new status that has the same health, until its next resync. It never ignores a child's
        # edit, and this is the child whose edits cost least.
        metadata["annotations"] = {MESSAGE_ANNOTATION: digest(pool.service.status.message)}
    return kinds.DISRUPTION_BUDGET.document(metadata, spec=spec)


def _autoscaler(pool: Pool, scaling: Autoscaling) -> Document:
    # The ranker's container alone, so that an idle sidecar does not dilute the figure.
    usage = {"type": "Utilization", "averageUtilization": scaling.target_cpu_percent}
    cpu = {"name": "cpu", "container": pool.role, "target": usage}
    metrics: list[Document] = [{"type": "ContainerResource", "containerResource": cpu}]
    if delay := scaling.target_queue_delay_milliseconds:
        metrics.append(_pod_metric({"name": "rankplane_queue_delay_seconds"}, delay))
    if latency := scaling.node_latency:
        labels = {"scene": latency.scene, "node": latency.node}
        metric = {"name": "rankplane_node_latency_seconds", "selector": {"matchLabels": labels}}
        metrics.append(_pod_metric(metric, latency.target_milliseconds))
    spec = {
        "scaleTargetRef": {"apiVersion": kinds.DEPLOYMENT.api_version, "kind": "Deployment", "name": pool.name},
        "minReplicas": scaling.min_replicas,
        "maxReplicas": scaling.max_replicas,
        "metrics": metrics,
    }
    return kinds.AUTOSCALER.document(_metadata(pool), spec=spec)


def _pod_metric(metric: Document, milliseconds: float) -> Document:
    target = {"type": "AverageValue", "averageValue": f"{milliseconds:f}m"}
    return {"type": "Pods", "pods": {"metric": metric, "target": target}}


def _metadata(pool: Pool) -> Document:
    return child_metadata(pool.service, pool.name, pool.labels)
