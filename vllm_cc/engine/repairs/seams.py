"""Where the repairs of stock's faults attach to vLLM."""

from vllm_cc.engine.seam import Feature, Seam

_STOCK_CC = "vllm.v1.conf_compute_utils:"
_TIMING = "a torch.Event under CC whose elapsed_time works"
_SOFT_STOP = "time to tear down after --shutdown-timeout, and an engine that heeds SIGTERM at once"

PLAIN_EVENT = Seam(_STOCK_CC + "_orig_event_cls", "time plain twins of stock's events", _TIMING)
EVENT_TARGET = Seam(_STOCK_CC + "_record_target", "record a twin on its stream", _TIMING, "stream")

EVENT_TIMING = Feature(
    "the repair of event timing",
    (PLAIN_EVENT, EVENT_TARGET),
    without_it="elapsed_time raises, as it does on stock's CC path",
)

WATCH_ACTORS = Seam(
    "vllm.v1.engine.utils:CoreEngineActorManager.monitor_engine_liveness",
    "stop the server when an engine under Ray has raised",
    "a monitor that catches RayTaskError as well as RayActorError",
    "self",
    "failed_proc_name",
)
SERVE_HTTP = Seam(
    "vllm.entrypoints.launchers.api_server.entry:serve_http",
    "exit with an error when the engine has died, and wait for no request after it has gone",
    "an exit status other than 0 after the engine's death, and a bounded wait for connections",
    "app",
)
FAIL_REQUESTS = Seam(
    "vllm.v1.engine.output_processor:OutputProcessor.propagate_error",
    "end the requests that came while the engine was leaving",
    "an AsyncLLM.shutdown that ends them",
    "self e",
)
WATCH_SERVERS = Seam(
    "vllm.entrypoints.cli.serve:wait_for_completion_or_failure",
    "stop the engines before several API servers, and put off SIGKILL",
    "API servers that honour --shutdown-timeout",
    "api_server_manager engine_manager coordinator",
)
STOP_ENGINES = Seam("vllm.v1.engine.utils:shutdown", "put off SIGKILL", _SOFT_STOP, "procs timeout")
HEED_SHUTDOWN = Seam(
    "vllm.v1.engine.core:EngineCoreProc._handle_shutdown",
    "abort the requests that outlast --shutdown-timeout",
    _SOFT_STOP,
    "self",
    "shutdown_state shutdown_timeout RUNNING REQUESTED",
)

_EXITS_AS_STOCK = "the exit status may be 0 after the engine has died"
_STOPS_AS_STOCK = "the server stops as stock does, which may drop requests or kill a worker"
# One feature for each process or import, since checking a seam imports its module.
ACTOR_STATUS = Feature("the exit status under Ray", (WATCH_ACTORS,), _EXITS_AS_STOCK)
SERVER_STATUS = Feature("the server's exit status", (SERVE_HTTP,), _EXITS_AS_STOCK)
LAST_REQUESTS = Feature("ending the last requests", (SERVE_HTTP, FAIL_REQUESTS), _STOPS_AS_STOCK)
STOP_ORDER = Feature("stopping engines before API servers", (WATCH_SERVERS,), _STOPS_AS_STOCK)
LATE_KILL = Feature("putting off SIGKILL", (STOP_ENGINES,), _STOPS_AS_STOCK)
SOFT_STOP = Feature("the engine's soft stop", (HEED_SHUTDOWN,), _STOPS_AS_STOCK)

DUMP_STEP = Seam(
    "vllm.v1.engine.core:dump_engine_exception",
    "keep requests out of the log when a step fails",
    "a dump with no stop strings, schemas or draft tokens",
    "config scheduler_output",
)

QUIET_DUMP = Feature("keeping requests out of a crash dump", (DUMP_STEP,))

KIMI_TOPOLOGY = Seam(
    "vllm.models.kimi_k3.nvidia.latent_moe_runner:get_symmetric_memory_topology",
    "keep Kimi K3 off a fused kernel that needs multicast",
    "a check for multicast before that kernel is chosen",
    "group",
)

NO_MULTICAST = Feature("keeping Kimi K3 off multicast", (KIMI_TOPOLOGY,))

_COMMUNICATORS = "vllm.distributed.device_communicators."
_OFF_MEANS_OFF = "models that heed the settings for FlashInfer's all-reduce and symmetric memory"
NEW_COMMUNICATOR = Seam(
    _COMMUNICATORS + "cuda_communicator:CudaCommunicator.__init__",
    "repair the collectives just before they are chosen",
    _OFF_MEANS_OFF,
    "self cpu_group",
)
CHOOSE_ALL_REDUCE = Seam(
    _COMMUNICATORS + "flashinfer_all_reduce:_resolve_fi_ar_backend",
    "keep FlashInfer's trtllm all-reduce from a workspace of mnnvl's size, which it overflows",
    "a fallback to trtllm that sizes its own workspace",
    "group",
    "VLLM_FLASHINFER_ALLREDUCE_BACKEND",
)
NEW_WORKSPACE = Seam(
    _COMMUNICATORS + "flashinfer_all_reduce:_create_workspace",
    "keep models off FlashInfer's all-reduce where the plan has turned it off",
    _OFF_MEANS_OFF,
    "backend world_size",
)
EXCHANGE_TOPOLOGY = Seam(
    "vllm.v1.attention.ops.cp_common:get_symmetric_memory_topology",
    "send attention's exchanges by NCCL where peers' memory can't be mapped",
    _OFF_MEANS_OFF,
    "group",
)
_SET_TRTLLM = "on one host, set VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm"
_MAY_MAP_PEERS = "some models may still map their peers' memory"
COMMUNICATOR = Feature("the repairs of collectives", (NEW_COMMUNICATOR,), _SET_TRTLLM)
NO_MNNVL = Feature("its choice of FlashInfer's all-reduce", (CHOOSE_ALL_REDUCE,), _SET_TRTLLM)
NO_WORKSPACE = Feature("its refusal of fused all-reduces", (NEW_WORKSPACE,), _MAY_MAP_PEERS)
NO_DIRECT_EXCHANGE = Feature("its exchanges by NCCL", (EXCHANGE_TOPOLOGY,), _MAY_MAP_PEERS)

IN_SERVER = (
    WATCH_ACTORS,
    SERVE_HTTP,
    FAIL_REQUESTS,
    WATCH_SERVERS,
    STOP_ENGINES,
    HEED_SHUTDOWN,
    DUMP_STEP,
)
FEATURES = (
    EVENT_TIMING,
    ACTOR_STATUS,
    SERVER_STATUS,
    LAST_REQUESTS,
    STOP_ORDER,
    LATE_KILL,
    SOFT_STOP,
    QUIET_DUMP,
    NO_MULTICAST,
    COMMUNICATOR,
    NO_MNNVL,
    NO_WORKSPACE,
    NO_DIRECT_EXCHANGE,
)
