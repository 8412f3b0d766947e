import subprocess

import psutil
import pytest

from tests.support.lab import Cluster, until


@pytest.mark.real
@pytest.mark.timeout(400)
def test_a_pod_runs_outlives_a_kubelet_restart_and_nothing_is_left():
    with Cluster() as cluster:
        container = {"name": "sleeper", "image": cluster.IMAGE, "imagePullPolicy": "Never"}
        pod = {"metadata": {"name": "smoke"}, "spec": {"containers": [container]}}
        cluster.request("POST", "/api/v1/namespaces/default/pods", pod)
        cluster.run("kubectl", "wait", "--for=condition=Ready", "--timeout=100s", "pod/smoke")
        cluster.run("kubectl", "exec", "smoke", "--", "touch", "/before")
        assert cluster.path("/var/lib/kubelet/device-plugins/kubelet.sock").is_socket()
        assert cluster.run("helm", "list", "--output=json").stdout.strip() == "[]"

        script = "trap 'exit 7' TERM; echo up; while :; do sleep 0.1; done"
        shell = cluster.start("sh", "-c", script, stdout=subprocess.PIPE)
        with shell.stdout:
            shell.stdout.readline()
        shell.terminate()
        assert shell.wait(30) == 7

        cluster.restart_kubelet()
        until(lambda: cluster.run("kubectl", "exec", "smoke", "--", "ls", "/before", check=False).stdout)
        processes = cluster._init.children(recursive=True)
        assert "sleep" in [process.name() for process in processes]

    assert not any(map(psutil.Process.is_running, processes))
    assert not cluster.directory.exists()
