"""The variables that lead each MPI library to the PMI server. No I/O.

They must be known before the server runs. A port, unlike RFC 13's `PMI_FD`, also reaches a program whose wrapper closes
descriptors, as Python's `subprocess` does, and serves one program after another.
"""

from hasched.worker.keeper.pmi.messages import Layout

_URIS = tuple(f"PMIX_SERVER_URI{version}" for version in ("41", "4", "3", "21", "2"))
_FIXED = {
    "PMIX_SECURITY_MODE": "native",
    "PMIX_GDS_MODULE": "hash",
    # A busy host may take longer to start the server than the few seconds that a client allows.
    "PMIX_MCA_ptl_base_handshake_wait_time": "600",
    # Addresses are exchanged at the first fence, and cannot be fetched one by one later.
    "OMPI_MCA_pmix_base_async_modex": "0",
    "OMPI_MCA_pmix_base_collect_data": "1",
}

NAMES = (
    *_URIS,
    *_FIXED,
    *("PMIX_NAMESPACE", "PMIX_RANK"),
    *("PMI_PORT", "PMI_FD", "PMI_JOBID", "PMI_SIZE", "PMI_RANK", "PMI_ID", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
)
"""All that a task may be given. None may pass on to another step or job."""


def for_pmi(layout: Layout, local_rank: int, port: int) -> dict[str, str]:
    values = {"PMI_PORT": f"127.0.0.1:{port}", "PMI_JOBID": layout.name, "PMI_SIZE": str(layout.size)}
    values |= {"MPI_LOCALNRANKS": str(len(layout.here)), "MPI_LOCALRANKID": str(local_rank)}
    return values | dict.fromkeys(("PMI_RANK", "PMI_ID"), str(layout.here[local_rank]))


def for_pmix(layout: Layout, local_rank: int, port: int) -> dict[str, str]:
    values = {"PMIX_NAMESPACE": layout.name, "PMIX_RANK": str(layout.here[local_rank])}
    return values | dict.fromkeys(_URIS, f"{layout.name}-server.0;tcp4://127.0.0.1:{port}") | _FIXED
