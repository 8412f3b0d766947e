import pytest

from agent.plugin import flag_problems

CDI = {"plugin": {"deviceListStrategy": ["cdi-cri", "cdi-annotations"]}}
BOTH = {"plugin": {"deviceListStrategy": ["cdi-cri", "envvar"]}}
REQUIRED = {"channelIDs": [0], "required": True}


@pytest.mark.parametrize(
    ("flags", "imex", "found"),
    [
        ({"migStrategy": "mixed", "deviceDiscoveryStrategy": "nvml", "gfd": {"oneshot": True}}, {}, {}),
        (BOTH | {"gdsEnabled": True}, REQUIRED, {}),
        (CDI | {"gdsEnabled": False}, {"required": True}, {}),
        ({"failOnInitError": False}, {}, {"flags.failOnInitError": "warning"}),
        ({"mpsRoot": "/mps"}, {}, {"flags.mpsRoot": "warning"}),
        ({"plugin": {"nvidiaCTKPath": "/ctk"}}, {}, {"flags.plugin.nvidiaCTKPath": "warning"}),
        ({"plugin": {"containerDriverRoot": "/d"}}, {}, {"flags.plugin.containerDriverRoot": "warning"}),
        ({"deviceDiscoveryStrategy": "tegra"}, {}, {"flags.deviceDiscoveryStrategy": "error"}),
        ({"plugin": {"deviceListStrategy": "smoke"}}, {}, {"flags.plugin": "error"}),
        (CDI | {"mofedEnabled": True}, {}, {"flags.mofedEnabled": "warning"}),
        (CDI, {"channelIDs": [0]}, {"imex.channelIDs": "warning"}),
        (CDI, REQUIRED, {"imex.channelIDs": "error"}),
    ],
)
def test_a_flag_without_support_is_reported_by_its_key(flags, imex, found):
    problems = flag_problems({"version": "v1", "flags": flags, "imex": imex})
    assert {problem.key: problem.severity for problem in problems} == found
