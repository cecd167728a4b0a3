"""`--load-format cc_pool`: vLLM's default loader, with its copies carried by a pool."""

import copy
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.weight_utils import enable_tqdm

from vllm_cc.bridge.pool.deferral import Deferral
from vllm_cc.bridge.pool.device import DeviceError, open_device
from vllm_cc.bridge.pool.pool import Pool
from vllm_cc.bridge.pool.uploads import BulkUploads
from vllm_cc.engine.loader import checkpoint
from vllm_cc.engine.loader.contents import Contents
from vllm_cc.engine.loader.reading import Named, Reading
from vllm_cc.engine.loader.teardown import retired, wait_for_teardown
from vllm_cc.engine.runner import note_fallback
from vllm_cc.host.cc import detect_cc
from vllm_cc.policy.pool import STOCK_OPTIONS, Surroundings, read_options, size_pool

logger = init_logger("vllm.cc")


class PoolLoader(DefaultModelLoader):
    def __init__(self, load_config: LoadConfig) -> None:
        extra = load_config.model_loader_extra_config
        self._options = read_options(extra)
        self._shared_config = load_config
        stock = copy.copy(load_config)
        stock.load_format = "auto"
        stock.model_loader_extra_config = {key: extra[key] for key in extra.keys() & STOCK_OPTIONS}
        super().__init__(stock)
        self._device: torch.device | None = None
        self._workers = 1
        self._pool: Pool | None = None
        self._deferral: Deferral | None = None
        self._reading = Reading()

    def load_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, *rest: object, **named: object
    ) -> torch.nn.Module:
        parallel = vllm_config.parallel_config
        self._device = torch.device(self.load_config.device or vllm_config.device_config.device)
        self._workers = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        # Some models build a default loader from that config, and it refuses our options.
        shared, options = self._shared_config, self._shared_config.model_loader_extra_config
        shared.model_loader_extra_config = self.load_config.model_loader_extra_config
        try:
            # A draft may be one layer of its target's checkpoint.
            if self._options.prewarm and model_config.runner_type != "draft":
                ranks = (
                    parallel.world_size_across_dp if model_config.is_moe else parallel.world_size
                )
                self._prewarm(model_config, ranks)
            return super().load_model(vllm_config, model_config, *rest, **named)
        except BaseException:
            self._retire_pool()
            wait_for_teardown()
            raise
        finally:
            shared.model_loader_extra_config = options

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        is_starting, self._reading = self._device is not None, Reading()
        try:
            with self._pooled(model, model_config), self._reading.naming_the_file():
                super().load_weights(model, model_config)
        finally:
            self._device = None
            self._retire_pool()
            if not is_starting:
                wait_for_teardown()

    def track_weights_loading(self, model: torch.nn.Module, *args: object, **named: object) -> None:
        # First, since vLLM's own check can't name the file.
        self._require_promised_weights(model)
        super().track_weights_loading(model, *args, **named)

    def _require_promised_weights(self, model: torch.nn.Module) -> None:
        if self._reading.may_be_incomplete and (deferral := self._deferral):
            sizes = {name: deferral.unwritten_bytes(p) for name, p in model.named_parameters()}
            self._reading.require_complete({name: size for name, size in sizes.items() if size})

    def _get_weights_iterator(self, source: DefaultModelLoader.Source) -> Iterator[Named]:
        tensors = super()._get_weights_iterator(source)  # It calls _prepare_weights at once.
        return self._reading.follow(tensors, self._reading.sources[-1], source.prefix)

    def _prepare_weights(
        self,
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
        *rest: object,
        **named: object,
    ) -> tuple[str, list[str], bool, str]:
        where = model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides
        try:
            folder, files, is_safetensors, index = super()._prepare_weights(*where, *rest, **named)
        except (ValueError, LookupError, TypeError, AttributeError):
            # vLLM's errors from a damaged index don't name it.
            cache = self.load_config.download_dir
            checkpoint.check_indexes(model_name_or_path, subfolder or "", revision, cache)
            raise
        contents = Contents()
        if is_safetensors:
            # A model that names its own files may want only some.
            are_all = allow_patterns_overrides is None
            contents = checkpoint.read_shards(files, Path(folder, index), are_all)
        elif self._deferral is not None:
            _say_stock_loads("the checkpoint is not in safetensors format")
            self._deferral.is_on = False
        if self._deferral is None:
            # Only the pool sees which weights stay unwritten, so assume that every shard is needed.
            contents.require_every_shard()
        self._reading.sources.append(contents)
        return folder, files, is_safetensors, index

    def _prewarm(self, model_config: ModelConfig, ranks: int) -> None:
        """The contexts are then made while vLLM builds the model."""
        cache = self.load_config.download_dir
        if size := checkpoint.size_on_disk(model_config.model, model_config.revision, cache):
            try:
                self._start_pool(self._device, size // ranks, still_to_allocate=size // ranks)
            except DeviceError as error:
                logger.debug("cc_pool could not start early: %s", error)

    def _start_pool(self, where: torch.device, size: int, still_to_allocate: int = 0) -> Pool:
        device = open_device(where)
        cpus, free = len(os.sched_getaffinity(0)), device.free_bytes() - still_to_allocate
        around = Surroundings(detect_cc().serialized, cpus, self._workers, free)
        self._pool = Pool(device, size_pool(size, self._options, around))
        return self._pool

    def _retire_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()
            retired.append(self._pool)
        self._pool = None

    @contextmanager
    def _pooled(self, model: torch.nn.Module, model_config: ModelConfig) -> Iterator[None]:
        # No list of the weights may outlive a call here: the model must be able to free them.
        try:
            _require_plain_weights(model, model_config)
            where = self._device or next(model.parameters()).device
            pool = self._pool or self._start_pool(where, sum(p.nbytes for p in model.parameters()))
            pool.wait_until_usable()
        except DeviceError as error:
            _say_stock_loads(str(error))
            pool = None
        if pool is None:
            yield
            return

        def weights() -> Iterator[torch.Tensor]:
            on_device = (p for p in model.parameters() if p.device.type == where.type)
            return filter(pool.device.holds, on_device)

        started, total = time.perf_counter(), sum(weight.nbytes for weight in weights())
        self.load_config.use_tqdm_on_load = False  # Our bar takes the place of stock's.
        with _progress_bar(total, self._shared_config.use_tqdm_on_load) as bar:
            uploads = BulkUploads(pool, lambda size: bar.update(min(size, total - bar.n)))
            deferral = self._deferral = Deferral(weights(), uploads)
            try:
                with deferral:
                    yield
                uploads.finish()
                self._require_promised_weights(model)
            finally:
                uploads.abandon()
                self._deferral = None
        if deferral.is_on:
            _log_usage(pool, deferral.bypassed, time.perf_counter() - started)


def _require_plain_weights(model: torch.nn.Module, model_config: ModelConfig) -> None:
    if model_config.quantization == "torchao":
        raise DeviceError("torchao's weights are not plain tensors")
    unready = [p.is_meta or torch.nn.parameter.is_lazy(p) for p in model.parameters()]
    quantizes = any(getattr(module, "quantizes_on_load", False) for module in model.modules())
    if quantizes or not unready or any(unready):
        raise DeviceError("the weights get their memory, or are quantized, only as they load")


def _say_stock_loads(reason: str) -> None:
    logger.warning("cc_pool leaves this model to the stock loader: %s.", reason)
    note_fallback("pool-loader")


def _progress_bar(total: int, wanted: bool) -> Any:
    # As with vLLM's own bars, the newline keeps each update whole in a log.
    layout = "{desc}: {percentage:3.0f}% {n_fmt}B of {total_fmt}B [{elapsed}, {rate_noinv_fmt}]\n"
    options: dict[str, Any] = {
        "total": total,
        "unit": "B",
        "unit_scale": True,
        "mininterval": 1,
        "smoothing": 0,
    }
    return tqdm(desc="cc_pool", bar_format=layout, disable=not enable_tqdm(wanted), **options)


def _log_usage(pool: Pool, bypassed: int, seconds: float) -> None:
    usage = pool.usage
    logger.info(
        "cc_pool carried %d bytes in %.2f s (%.2f GB/s), in %d crossings on %d context(s). Its "
        "lanes spent %.2f s reading and %.2f s crossing. %d bytes took the stock route.",
        *(usage.bytes, seconds, usage.bytes / seconds / 1e9, usage.crossings),
        *(len(pool.contexts_used), usage.reading_s, usage.crossing_s, bypassed),
    )
