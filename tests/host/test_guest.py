import pytest

from vllm_cc.host.guest import detect_guest


@pytest.mark.parametrize(
    ("flags", "device", "cpu_caps", "kind"),
    [
        ("fpu hypervisor tdx_guest", None, None, "TDX"),
        ("hypervisor sev sev_es sev_snp", None, None, "SEV-SNP"),
        ("svm sev sev_es sev_snp", None, 0, "none"),
        ("tdx_host_platform", None, None, "none"),
        ("hypervisor", "dev/sev-guest", None, "SEV-SNP"),
        (None, "sys/class/misc/tdx_guest", None, "TDX"),
        ("hypervisor", None, 4, "SEV-SNP"),
        ("hypervisor tdx_guest", None, 3, "TDX"),
        (None, None, 99, "type 99"),
        (None, None, None, "none"),
    ],
)
def test_a_guest_is_told_from_its_host_and_from_a_plain_vm(tmp_path, flags, device, cpu_caps, kind):
    files = {"proc/cpuinfo": flags and f"processor\t: 0\nflags\t\t: {flags}\n", device: ""}
    for name, text in files.items():
        if name is not None and text is not None:
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).write_text(text)
    assert detect_guest(cpu_caps, tmp_path).kind == kind
