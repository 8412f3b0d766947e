import pytest

from agent.kube import Api, Eviction, KubeError, evict
from tests.support.api_server import refuse
from tests.support.lab import rule

BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
PODS = "/api/v1/namespaces/default/pods"


def test_an_overloaded_server_is_not_taken_for_a_disruption_budget(server, api):
    server.faults["create"].append(refuse(429, "TooManyRequests", Retry_After="1"))
    with pytest.raises(KubeError, match='cannot create pods/eviction "job"'):
        evict(api, "default", "job")


@pytest.mark.real
def test_a_pod_is_evicted_only_when_its_budget_allows(plane, name):
    api = Api(plane.service_account(name, [rule("pods/eviction", "create")]).kubeconfig)
    metadata = {"name": name, "labels": {"app": name}}
    plane.request(
        "POST", PODS, {"metadata": metadata, "spec": {"containers": [{"name": "c", "image": "none"}]}}
    )
    running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    plane.request("PATCH", f"{PODS}/{name}/status", {"status": running})
    budget = {"minAvailable": 1, "selector": {"matchLabels": metadata["labels"]}}
    plane.request("POST", BUDGETS, {"metadata": metadata, "spec": budget})

    refusal = evict(api, "default", name)
    assert refusal.outcome == "refused"
    assert f"disruption budget {name}" in refusal.reason

    plane.request("DELETE", f"{BUDGETS}/{name}")
    assert evict(api, "default", name, uid="of-an-earlier-pod") == Eviction("gone")
    assert evict(api, "default", name) == Eviction("evicted")
    assert evict(api, "default", name) == Eviction("gone")
