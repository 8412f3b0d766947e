"""The Kubernetes API server: what is wanted of a node, what it reports back, and the fleet as a whole."""

from agent.kube.api import Api
from agent.kube.errors import KubeError
from agent.kube.eviction import Eviction, evict
from agent.kube.fleet import Fleet, follow_fleet, read_fleet
from agent.kube.objects import read_configmap, read_labels
from agent.kube.reporter import NodeReporter
from agent.kube.status import NodeStatus
from agent.kube.watch import ConfigMapWatch, NodeWatch, Watched

__all__ = [
    "Api",
    "ConfigMapWatch",
    "Eviction",
    "Fleet",
    "KubeError",
    "NodeReporter",
    "NodeStatus",
    "NodeWatch",
    "Watched",
    "evict",
    "follow_fleet",
    "read_configmap",
    "read_fleet",
    "read_labels",
]
