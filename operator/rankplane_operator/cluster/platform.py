"""The Platform of one service whose pods are in a Kubernetes cluster. It reads the cache, and writes what differs."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankplane.contract.errors import InvalidError, UnavailableError
from rankplane.contract.pod import GRPC_PORT
from rankplane.resources.bundle import ModelBundle
from rankplane.resources.experiment import ExperimentPlan
from rankplane.resources.kinds import AnyResource
from rankplane.resources.service import RankService
from rankplane_operator.cluster import kinds
from rankplane_operator.cluster.api_server import ApiRefusedError, ApiServer
from rankplane_operator.cluster.children import Children
from rankplane_operator.cluster.events import EventSeries
from rankplane_operator.cluster.informer import Entry, InformerCache
from rankplane_operator.cluster.kinds import POOL_LABEL, RESOURCES, TOWER_LABEL, Document, annotation, label
from rankplane_operator.cluster.manifests import (
    boot_manifest,
    has_our_contract,
    has_shape,
    keeps_image,
    pool_manifests,
    wanted_template,
)
from rankplane_operator.cluster.metrics import PASSES
from rankplane_operator.cluster.network_policies import declared_policy, default_policy
from rankplane_operator.cluster.notifications import Notifier
from rankplane_operator.cluster.pod_template import SHAPE_ANNOTATION
from rankplane_operator.cluster.pods import condition, has_ended, node_refusal, read_pod, unpinning_container
from rankplane_operator.cluster.pools import Pool, headless_name, pools
from rankplane_operator.cluster.records import AdminToken, Records, StoredRecord
from rankplane_operator.cluster.settings import OperatorSettings
from rankplane_operator.cluster.statuses import Statuses
from rankplane_operator.cluster.stored import boot_name, read_boot
from rankplane_operator.rollout.state.assignments import secrets_in_use
from rankplane_operator.rollout.state.decision import Decision, StatusEvent
from rankplane_operator.rollout.state.observed import Observed, RecoverySources
from rankplane_operator.rollout.state.record import Record

log = logging.getLogger(__name__)


class SharedClients(NamedTuple):
    """What all the services' platforms use."""

    api: ApiServer
    informer: InformerCache
    statuses: Statuses
    records: Records
    notifier: Notifier
    settings: OperatorSettings


class ClusterPlatform:
    def __init__(self, shared: SharedClients, namespace: str, name: str) -> None:
        self._api, self._informer, self._statuses, self._records, self._notifier, self._operator = shared
        self._namespace, self._name = namespace, name
        self._children = Children(shared.api, shared.informer, namespace, name)
        self._record, self._token = StoredRecord(shared.api, shared.informer), AdminToken(shared.api)
        self._events, self._refusal = EventSeries(), ""

    async def observe(self) -> Observed | None:
        PASSES.inc()
        entry = self._entry()
        # A foreground deletion waits for the children to go, so they must not be made again.
        if entry is None or "deletionTimestamp" in entry.document["metadata"]:
            return None
        service = entry.resource
        if not isinstance(service, RankService):
            await self._statuses.refuse(entry, str(service))
            return None
        try:
            await self._token.refresh(service)
            record = await self._record.read(service)
        except (InvalidError, ApiRefusedError) as error:
            await self._statuses.refuse(entry, str(error))
            return None
        return self._observed(service, record)

    async def token(self) -> str:
        return self._token.value

    async def save(self, record: Record) -> bool:
        try:
            return await self._record.write(record)
        except ApiRefusedError as error:
            if entry := self._entry():
                await self._statuses.refuse(entry, f"Decisions cannot be stored, so none is made: {error}")
            raise

    async def apply(self, service: RankService, decision: Decision) -> None:
        deployments = self._children.live(kinds.DEPLOYMENT)
        templates = self._templates(service, decision.record)
        manifests = [boot_manifest(service, decision.boot, self._other_boot_files(deployments.values()))]
        manifests += self._network_policies(service, templates)
        for pool in pools(service):
            manifests += pool_manifests(pool, templates[pool.name], deployments.get(pool.name))
        self._refusal = await self._children.apply(manifests)
        await self._children.prune(manifests, decision.towers)

    async def write_status(self, resource: AnyResource) -> None:
        if isinstance(resource, ModelBundle):
            await self._statuses.write_use(resource, self._name)
        else:
            await self._statuses.write(resource)

    async def emit(self, events: Sequence[StatusEvent]) -> None:
        for event in events:
            log.info("%s: %s", event.reason, event.message, extra={"service": f"{self._namespace}/{self._name}"})
            self._notifier.notify(event)
            try:
                await self._api.apply(kinds.EVENT, self._events.manifest(event, time.time()))
            except UnavailableError as error:
                log.warning("An event was lost: %s", error)

    def _entry(self) -> Entry | None:
        return self._informer.entries(RESOURCES["RankService"], self._namespace).get(self._name)

    def _templates(self, service: RankService, record: Record | None) -> dict[str, Document]:
        """By pool name."""
        secrets, deployments = secrets_in_use(service.spec, record), self._children.live(kinds.DEPLOYMENT)
        pods = self._children.live(kinds.POD).values()
        return {
            pool.name: wanted_template(pool, secrets, deployments.get(pool.name), pods, self._operator)
            for pool in pools(service)
        }

    def _other_boot_files(self, deployments: Iterable[Document]) -> dict[str, str]:
        """Those of other contract versions stay for as long as a pod may start from one."""
        readers = [*(each["spec"]["template"] for each in deployments), *self._children.live(kinds.POD).values()]
        stored = self._children.live(kinds.CONFIG_MAP).get(boot_name(self._name), {})
        return {} if all(map(has_our_contract, readers)) else stored.get("data", {})

    def _network_policies(self, service: RankService, templates: Mapping[str, Document]) -> list[Document]:
        if policy := service.spec.network_policy:
            return [declared_policy(service, policy, self._operator)]
        if not self._operator.network_policy:
            return []
        others = [entry.document for entry in self._informer.entries(kinds.NETWORK_POLICY, self._namespace).values()]
        return [default_policy(pool, templates[pool.name], others, self._operator) for pool in pools(service)]

    def _observed(self, service: RankService, record: Record | None) -> Observed:
        wanted = {pool.name: pool for pool in pools(service)}
        secrets, templates = secrets_in_use(service.spec, record), self._templates(service, record)
        every_pod = self._children.live(kinds.POD).values()
        pods = [pod for pod in every_pod if not has_ended(pod)]
        deployments = self._children.live(kinds.DEPLOYMENT)
        # A tower that the spec has dropped keeps its address for as long as it has pods.
        towers = {label(each, TOWER_LABEL): name for name, each in deployments.items() if label(each, TOWER_LABEL)}
        towers |= {pool.tower.name: name for name, pool in wanted.items() if pool.tower}

        def is_current(pod: Document) -> bool:
            if (template := templates.get(label(pod, POOL_LABEL))) is None:
                return True
            shape = annotation(template, SHAPE_ANNOTATION)
            return has_shape(pod, shape, secrets) and has_our_contract(pod) == has_our_contract(template)

        def is_pinned(pod: Document) -> bool:
            return keeps_image(pod, templates.get(label(pod, POOL_LABEL), pod), self._operator)

        current = [pod for pod in pods if is_current(pod) and "deletionTimestamp" not in pod["metadata"]]
        problems = [self._refusal, *map(_replica_failure, deployments.values())]
        problems += [_pinning_problem(pod, wanted.get(label(pod, POOL_LABEL))) for pod in current]
        plans = self._informer.resources(ExperimentPlan, self._namespace)
        return Observed(
            service=service,
            record=record,
            bundles={bundle.name: bundle for bundle in self._informer.resources(ModelBundle, self._namespace)},
            plans=[plan for plan in plans if plan.spec.service == self._name],
            pods=[read_pod(pod, is_current(pod), time.time(), is_pinned(pod)) for pod in pods],
            group_targets={pool.group: self._targets(name) for name, pool in wanted.items() if not pool.tower},
            tower_targets={tower: self._targets(name) for tower, name in towers.items()},
            selector=",".join(f"{key}={value}" for key, value in wanted[self._name].selector.items()),
            shape_problem=next(filter(None, problems), ""),
            refused_pod=node_refusal(filter(is_current, every_pod), time.time()),
            operator=f"{self._operator.namespace}/{self._operator.name}",
            backup_folder=service.spec.backup_folder(self._namespace),
            recovery_sources=RecoverySources() if record else self._recovery_sources(),
        )

    def _recovery_sources(self) -> RecoverySources:
        boot = self._children.live(kinds.CONFIG_MAP).get(boot_name(self._name))
        return RecoverySources(self._records.last_seen(self._namespace, self._name), read_boot(boot) if boot else None)

    def _targets(self, pool_name: str) -> list[str]:
        return [f"dns:///{headless_name(pool_name)}.{self._namespace}.svc:{GRPC_PORT}"]


def _replica_failure(deployment: Document) -> str:
    """A quota or an admission rule refuses the pods, and not the Deployment."""
    failure = condition(deployment, "ReplicaFailure")
    if failure.get("status") != "True":
        return ""
    return f"Deployment {deployment['metadata']['name']} cannot make pods: {failure.get('message', '')}"


def _pinning_problem(pod: Document, pool: Pool | None) -> str:
    if not (pool and pool.cpu.pinning == "Required" and (container := unpinning_container(pod))):
        return ""
    return (
        f'Container "{container}" keeps the pods of {pool.name} from getting exclusive cores. '
        "Give it CPU and memory requests equal to its limits, or relax cpu.pinning"
    )
