"""What holds on every machine, however odd."""

import json

from hypothesis import given
from hypothesis import strategies as st

from vllm_cc.host.cc import CcMode, CcState, MultiGpuMode
from vllm_cc.host.fabric import partition_of
from vllm_cc.host.findings import Level
from vllm_cc.host.machine import Fabric, FabricState, Gpu, Health, Machine
from vllm_cc.host.report import as_data, as_text, examine


def maybe(*values):
    return st.sampled_from([None, *values])


fabrics = st.builds(
    Fabric, st.sampled_from(FabricState), st.sampled_from(Health), clique=maybe(0, 1)
)


@st.composite
def machines(draw):
    count = draw(st.integers(0, 9))
    gpus = tuple(
        Gpu(
            index,
            uuid=f"GPU-{index}f",
            fabric=draw(st.none() | fabrics),
            active_nvlinks=draw(maybe(0, 17, 18)),
            nvlink_peers=draw(maybe((), tuple(range(count)))),
        )
        for index in range(count)
    )
    cc = CcState(draw(st.sampled_from(CcMode)), "as read", draw(maybe(*MultiGpuMode)))
    return Machine(cc, ready=draw(maybe(True, False)), gpus=draw(st.sampled_from([gpus, None])))


@given(machines(), maybe(1, 2, 3, 8, 16))
def test_every_report_is_whole_and_claims_no_attestation(machine, size):
    report = examine(machine, {}, size, preview=False)
    text, data = as_text(report), json.dumps(as_data(report))
    assert "attested" not in text + data and "None" not in text
    assert ("ERROR" in text) != report.can_serve
    for finding in report.findings:
        assert finding.cause.endswith(".") and finding.remedy
        assert finding.check != "ready" or machine.cc.certain
        assert finding.check != "bridge" or (machine.cc.serialized and size != 1)
    if report.fits is False:
        assert not report.can_serve


@given(machines())
def test_a_failed_fabric_among_several_gpus_is_never_waited_for(machine):
    gpus = machine.gpus or ()
    failed = any(gpu.fabric and gpu.fabric.state is FabricState.FAILED for gpu in gpus)
    findings = examine(machine, {}, None, preview=False).findings
    lasting = [f for f in findings if f.level is Level.ERROR and not f.transient]
    assert lasting or not (failed and len(gpus) > 1)
    assert not partition_of(machine).valid or (len(gpus) in (1, 2, 4, 8) and not failed)


@given(machines(), st.text("0123456789,-GPUf ²", max_size=12))
def test_any_device_list_selects_distinct_gpus_that_exist(machine, listed):
    visible = machine.visible_gpus(listed)
    assert len(set(visible)) == len(visible) and set(visible) <= set(machine.gpus or ())
    assert machine.visible_gpus(",".join(gpu.uuid for gpu in visible)) == visible
