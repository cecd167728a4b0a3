"""Makes and checks attestation reports. Nothing here imports vLLM or torch.

`verifier` checks a report, `attester` makes one, and `digests` reads a model folder.
"""

from importlib.util import find_spec

from vllm_cc.errors import CcError


def require_extra(only_to_sign: bool = False) -> None:
    """Call it before importing a module that signs or verifies.

    Signing needs only what vLLM itself installs, so a server's image can do without the extra.
    """
    for module in ("cryptography",) if only_to_sign else ("cryptography", "dcap_qvl"):
        if find_spec(module) is None:
            raise CcError(f"attestation needs {module}: pip install 'vllm-cc[attest]'")
