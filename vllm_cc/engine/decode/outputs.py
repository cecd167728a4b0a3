"""Downloads a step's outputs ourselves, and hands AsyncOutput stand-ins for them.

What we don't take, such as prompt logprobs, AsyncOutput downloads as it always does.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from vllm_cc.bridge.downloads import NUMPY_DTYPES, Download, Fetcher

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.async_utils import AsyncOutput

# Those of AsyncOutput's constructor, by name.
Arguments = dict[str, Any]

_OF_STEP = ("num_sampled_tokens", "num_drafted_tokens_per_req", "num_verified_tokens_per_req")
_OF_SAMPLER = ("sampled_token_ids", "num_nans")
_OF_LOGPROBS = (
    "logprob_token_ids",
    "logprobs",
    "selected_token_ranks",
    "cu_num_generated_tokens_tensor",
)


class _Landing:
    """Answers `tensor.to("cpu").numpy()` with the array that our download will fill."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def to(self, *args: object, **kwargs: object) -> "_Landing":
        return self

    def numpy(self) -> np.ndarray:
        return self._array


class _BothDone:
    """Replaces copy_event, so that nobody can wait for stock's downloads and miss ours."""

    def __init__(self, ours: Download, stock_event: torch.Event) -> None:
        self._ours = ours
        self._stock_event = stock_event

    def synchronize(self) -> None:
        self._ours.wait()
        self._stock_event.synchronize()


def start_output(
    stock_init: Callable[..., None], output: "AsyncOutput", downloader: Fetcher, named: Arguments
) -> None:
    if (tensors := tensors_in(named)) is None:
        return stock_init(output, **named)
    download = downloader.fetch(list(tensors.values()))
    finish_output(stock_init, output, named, list(tensors), download)


def start_on_compute_stream(
    stock_init: Callable[..., None], output: "AsyncOutput", downloader: Fetcher, named: Arguments
) -> None:
    """For the paper's variants, in which stock's own downloads take the compute stream too."""
    named["copy_stream"] = _without_wait(named["main_stream"])
    start_output(stock_init, output, downloader, named)


def tensors_in(named: Arguments) -> dict[str, torch.Tensor] | None:
    """What we download for AsyncOutput. None if NumPy has no type for one of them."""
    sampler = named["sampler_output"]
    offered = {name: named.get(name) for name in _OF_STEP}
    offered |= {name: getattr(sampler, name) for name in _OF_SAMPLER}
    if (logprobs := sampler.logprobs_tensors) is not None:
        offered |= {name: getattr(logprobs, name) for name in _OF_LOGPROBS}
    tensors = {name: tensor for name, tensor in offered.items() if tensor is not None}
    return tensors if all(tensor.dtype in NUMPY_DTYPES for tensor in tensors.values()) else None


def finish_output(
    stock_init: Callable[..., None],
    output: "AsyncOutput",
    named: Arguments,
    downloaded: list[str],
    download: Download,
) -> None:
    arrays = dict(zip(downloaded, download.arrays, strict=True))

    def stand_ins(names: tuple[str, ...], kind: Callable[[np.ndarray], object]) -> Arguments:
        return {name: kind(arrays[name]) for name in names if name in arrays}

    sampler = named["sampler_output"]
    if (logprobs := sampler.logprobs_tensors) is not None:
        logprobs = logprobs._replace(**stand_ins(_OF_LOGPROBS, torch.from_numpy))
    # A vLLM with our first release's patches would pack the stand-ins, which are not tensors.
    named.pop("packed_copy", None)
    named |= stand_ins(_OF_STEP, _Landing)
    named["sampler_output"] = dataclasses.replace(
        sampler, logprobs_tensors=logprobs, **stand_ins(_OF_SAMPLER, _Landing)
    )
    stock_init(output, **named)
    output.copy_event = _BothDone(download, output.copy_event)


class _ComputeStream(torch.cuda.Stream):
    def wait_stream(self, stream: object) -> None:
        """A stream is already in order with itself."""


def _without_wait(stream: torch.Stream) -> torch.Stream:
    if stream.device.type != "cuda":
        return stream
    return _ComputeStream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
