"""Where packed uploads and downloads attach to vLLM's model runner."""

from vllm_cc.engine.seam import Feature, Seam

_RUNNER = "vllm.v1.worker.gpu.model_runner:"
_BUFFERS = "vllm.v1.worker.gpu.buffer_utils:"
_STOCK_CC = "vllm.v1.conf_compute_utils:"
_WORKER_HOOK = "a worker hook that runs before the model runner is built"
_PACKING = "packed, change-only uploads in buffer_utils"
_DEADLINE = "a deadline on downloads, and failures that are raised"

NEW_RUNNER = Seam(
    _RUNNER + "GPUModelRunner.__init__",
    "give the runner our decode path",
    _WORKER_HOOK,
    "self vllm_config device",
    "install_conf_compute_copy_patches",
)
EXECUTE = Seam(
    _RUNNER + "GPUModelRunner.execute_model",
    "hold a step's uploads",
    _PACKING,
    "self scheduler_output intermediate_tensors dummy_run",
    "add_requests prepare_inputs",
)
PREPARE_INPUTS = Seam(
    _RUNNER + "GPUModelRunner.prepare_inputs",
    "send them before a kernel reads one",
    _PACKING,
    "self scheduler_output batch_req_state batch_desc",
    "async_tensor_h2d",
)
UPLOAD_INDICES = Seam(
    _RUNNER + "async_tensor_h2d", "upload the batch's indices", _PACKING, "data device dtype out"
)
NEW_HOST_ARRAY = Seam(
    _BUFFERS + "UvaBackedTensor.__init__", "mirror it on the GPU", _PACKING, "self", "np gpu"
)
UPLOAD_HOST_ARRAY = Seam(
    _BUFFERS + "UvaBackedTensor.copy_to_uva", "upload what changed", _PACKING, "self n"
)
NEW_ROW_TENSOR = Seam(
    _BUFFERS + "StagedWriteTensor.__init__", "pack its writes", _PACKING, "self", "gpu"
)
WRITE_ROWS = Seam(
    _BUFFERS + "StagedWriteTensor.apply_write",
    "read its staged writes",
    _PACKING,
    "self",
    "_staged_write_indices _staged_write_starts _staged_write_cu_lens _staged_chunks "
    "clear_staged_writes",
)
WRITE_GROUPS = Seam(
    _BUFFERS + "FusedStagedWriter.apply", "pack each group's writes", _PACKING, "self tensors"
)
WAKE_UP = Seam(
    "vllm.v1.worker.gpu_worker:Worker.wake_up", "upload again what sleep lost", _PACKING, "self"
)
NEW_OUTPUT = Seam(
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.__init__",
    "download the outputs together",
    "one packed download in AsyncOutput",
    "self model_runner_output sampler_output num_sampled_tokens main_stream copy_stream",
    "async_copy_to_np to_cpu_nonblocking copy_event",
)
READ_OUTPUT = Seam(
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
    "wait for that download",
    "one packed download in AsyncOutput",
    "self",
    "copy_event synchronize",
)
STOCK_STAGING = Seam(
    _RUNNER + "install_conf_compute_copy_patches",
    "leave it out of a variant",
    "nothing: only the variants need it",
)
STOCK_DRAIN = Seam(_STOCK_CC + "_d2h_executor", "put stock's downloads on our drain", _DEADLINE)
STOCK_DOWNLOAD = Seam(
    _STOCK_CC + "_d2h", "it submits to that executor", _DEADLINE, mentions="_d2h_executor submit"
)
STOP_RUNNER = Seam(
    _RUNNER + "GPUModelRunner.shutdown", "stop the drain, and free our graphs", _DEADLINE, "self"
)

LOGITS_PROCESSORS = Seam(
    "vllm.v1.worker.gpu.sample.sampler:Sampler.__init__",
    "find a custom processor, which may read a write that we hold",
    _PACKING,
    "self",
    "logits_processors",
)
ADD_REQUESTS = Seam(
    _RUNNER + "GPUModelRunner.add_requests",
    "find the other parts that it calls, which may do the same",
    _PACKING,
    "self scheduler_output",
    "add_request apply_staged_writes",
)
DECODE = Feature(
    "the decode path",
    (
        NEW_RUNNER,
        EXECUTE,
        PREPARE_INPUTS,
        UPLOAD_INDICES,
        NEW_HOST_ARRAY,
        UPLOAD_HOST_ARRAY,
        NEW_ROW_TENSOR,
        WRITE_ROWS,
        WRITE_GROUPS,
        WAKE_UP,
        NEW_OUTPUT,
        READ_OUTPUT,
        STOCK_STAGING,
        STOCK_DRAIN,
        STOCK_DOWNLOAD,
        STOP_RUNNER,
        LOGITS_PROCESSORS,
        ADD_REQUESTS,
    ),
)

_ONE_REPLY = "ranks that know that nobody reads their outputs"
REPLYING_RANK = Seam(
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor._get_output_rank",
    "it is the first tensor-parallel rank of the last stage",
    _ONE_REPLY,
    "self",
    "world_size tensor_parallel_size",
)
OWN_RANK = Seam(
    "vllm.distributed.parallel_state:get_tensor_model_parallel_rank",
    "tell whether this is that rank",
    _ONE_REPLY,
)
ONE_REPLIER = Feature("one-downloader", (REPLYING_RANK, OWN_RANK), "every rank downloads")

FEATURES = (DECODE, ONE_REPLIER)
