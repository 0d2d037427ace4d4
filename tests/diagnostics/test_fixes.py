import shutil

import pytest

from engine import known_issues
from engine.case import DeviceInUse, Outcome
from engine.diagnostics.fixes import Fix, fixes_for
from engine.models.library import Library
from engine.models.pull import pull_model
from engine.providers.devices import Device

DEVICES = [
    Device("gpu:0", "Big", "dml", "discrete", "pci:big", 1),
    Device("gpu:1", "Soft", "dml", "software", "pci:soft", 1, usable=False),
    Device("gpu:2", "Small", "dml", "integrated", "pci:small", 1),
]


def fixes(issue, library, model="none"):
    finding = known_issues.general_issue(issue).finding("")
    outcome = Outcome(model=model, device=DeviceInUse("gpu:0", "Big", "dml", ""), context=4096, findings=[finding])
    return fixes_for(outcome, DEVICES, library)


def test_a_lack_of_memory_offers_less_context_another_gpu_and_the_cpu(home):
    assert fixes("out-of-memory", Library(home)) == [
        Fix("Use a context of 2,048", context=2048),
        Fix("Run on Small", device="pci:small"),
        Fix("Run on the CPU", device="cpu"),
    ]


@pytest.mark.parametrize("issue", ["plugin-ep-version-mismatch", "driver-crash"])  # "cpu" alone, and after "other-gpu"
def test_a_gpus_other_provider_is_offered_once_whichever_one_failed(home, issue):
    both = [
        Device("gpu:0", "Big", "dml", "discrete", "pci:big", 1, luid="0x0_0x1"),
        Device("webgpu:0", "Big", "webgpu", "discrete", "webgpu:pci:big", 1, luid="0x0_0x1"),
    ]
    findings = [known_issues.general_issue(issue).finding("")]

    for failed, other in both, both[::-1]:
        outcome = Outcome(device=DeviceInUse(failed.id, "Big", failed.provider, ""), findings=findings)
        assert [fix.device for fix in fixes_for(outcome, both, Library(home))] == [other.key, "cpu"]


def test_the_right_variant_is_offered_from_the_hub_or_from_the_same_clone(home, hub, tiny, tmp_path):
    library = Library(home)
    for variant in "cpu_and_mobile/int4", "directml/int4":
        hub.publish("acme/ready", tiny, variant)
        shutil.copytree(tiny, tmp_path / "clone" / variant)
    (tmp_path / "clone" / "README.md").touch()
    pulled = pull_model(library, "acme/ready", None, None, "cpu", lambda _: None)

    assert fixes("invalid-arg-fused-node", library, pulled.name)[0].pull == "acme/ready"
    local = fixes("invalid-arg-fused-node", library, str(tmp_path / "clone" / "cpu_and_mobile" / "int4"))[0]
    assert local.add == (tmp_path / "clone" / "directml" / "int4").resolve()
